//! Split prefill and decode: one process computes a prompt's K and V, and another goes on with them.
//!
//! ```sh
//! cargo run -p infermem --example handoff
//! ```
//!
//! The decoder starts the prefiller, and reads its export from a pipe. A socket works the same.

#![expect(clippy::print_stdout, reason = "a program, not a library")]

use std::process::{Command, Stdio};
use std::task::Poll;
use std::time::Duration;
use std::{env, io};

use infermem::device::Buffer;
use infermem::wire::{FrameReader, FrameWriter};
use infermem::{DType, Device, KvCache, KvLayout, Metadata, Prompt, Sequence};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const NUM_LAYERS: usize = 4;
const HEAD_DIM: usize = 64;
const NUM_BLOCKS: usize = 16;
const PATIENCE: Duration = Duration::from_secs(30);

fn main() -> Result {
    // Both sides must agree on the model and the layout, or `import` names the difference.
    let device = Device::host();
    let cache = KvCache::builder(&device, KvLayout::new(NUM_LAYERS, 1, HEAD_DIM, DType::F32))
        .num_blocks(NUM_BLOCKS)
        .fingerprint(b"a digest of the weights")
        .build()?;
    if env::args().any(|arg| arg == "--prefill") { prefill(cache) } else { decode(cache) }
}

fn prefill(mut cache: KvCache) -> Result {
    let tokens = Vec::from_iter(1000..1100);
    let sequence = cache.admit(Prompt::new(&tokens))?;
    cache.reserve(&sequence, tokens.len())?;
    for (row, values) in rows(&mut cache, &sequence, &tokens)? {
        row.map_mut(|row| row.copy_from_slice(&values))?;
    }
    cache.commit(&sequence, &tokens)?;

    let export = cache.export(&sequence, PATIENCE)?;
    cache.release(sequence)?; // the export holds the blocks until they are copied
    let message = loop {
        match cache.poll_export(&export)? {
            Poll::Ready(message) => break message,
            Poll::Pending => cache.wait(PATIENCE), // or run a step of other requests
        };
    };
    Ok(FrameWriter::new(io::stdout()).write(&message)?)
}

fn decode(mut cache: KvCache) -> Result {
    let mut prefiller =
        Command::new(env::current_exe()?).arg("--prefill").stdout(Stdio::piped()).spawn()?;
    let pipe = prefiller.stdout.take().ok_or("no pipe")?;
    let message = FrameReader::new(pipe).read()?.ok_or("the prefiller sent nothing")?;
    assert!(prefiller.wait()?.success());

    let (sequence, tokens) = cache.import(&message)?;
    while cache.poll_load(&sequence)?.is_pending() {
        cache.wait(PATIENCE); // or run a step of other requests
    }
    assert_eq!((tokens.len(), cache.num_committed(&sequence)?), (100, 100));

    // The next token's attention finds all that the other process wrote.
    cache.reserve(&sequence, 1)?;
    for (row, values) in rows(&mut cache, &sequence, &tokens)? {
        row.map(|row: &[f32]| assert_eq!(row, values))?;
    }
    println!("The K and V of {} tokens arrived intact.", tokens.len());
    Ok(cache.release(sequence)?)
}

/// Stands in for a model: each row of K or V that `tokens` take, and the values that belong there.
fn rows(
    cache: &mut KvCache,
    sequence: &Sequence,
    tokens: &[u32],
) -> Result<Vec<(Buffer, Vec<f32>)>> {
    let mut table = [0; NUM_BLOCKS];
    cache.prepare([sequence], &mut Metadata::new().block_tables(&mut table, NUM_BLOCKS))?;
    let (block_size, row_bytes) = (cache.block_size(), HEAD_DIM * size_of::<f32>());
    let mut rows = Vec::new();
    for (number, tensor) in (0..NUM_LAYERS).flat_map(|layer| cache.tensors(0, layer)).enumerate() {
        for (position, &token) in tokens.iter().enumerate() {
            let slot = table[position / block_size] as usize * block_size + position % block_size;
            let row = tensor.buffer().slice(slot * row_bytes..(slot + 1) * row_bytes)?;
            let first = (token as usize * 2 * NUM_LAYERS + number) * HEAD_DIM;
            rows.push((row, Vec::from_iter((first..first + HEAD_DIM).map(|value| value as f32))));
        }
    }
    Ok(rows)
}
