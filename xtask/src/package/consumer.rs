//! The program that `cargo xtask package` builds outside the checkout. It is no module of xtask.

use infermem::wire::{Decoder, Encoder, Tensor};
use infermem::{DType, Device, KvCache, KvLayout, Metadata, Prompt};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let layout = KvLayout::new(2, 2, 64, DType::BF16);
    let mut cache = KvCache::builder(&Device::host(), layout).budget_bytes(1 << 20).build()?;
    let tokens: Vec<u32> = (0..40).collect();
    let seq = cache.admit(Prompt::new(&tokens))?;
    cache.reserve(&seq, tokens.len())?;
    cache.prepare([&seq], &mut Metadata::new())?;
    cache.commit(&seq, &tokens)?;
    cache.release(seq)?;
    assert_eq!(cache.probe(Prompt::new(&tokens))?, 32);

    let logits = Tensor::from_vec(vec![0.5f32; 4096], &[2, 2048])?;
    let received: Tensor = Decoder::new().decode(&Encoder::new().encode(&logits)?)?;
    assert_eq!(received, logits);
    Ok(())
}
