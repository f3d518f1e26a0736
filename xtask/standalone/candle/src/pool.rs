//! The paged K and V: tensors that candle owns, and lends to the cache.

use anyhow::Result;
use candle_core::{Device::Cpu, Tensor};
use infermem::device::{Buffer, MemoryType};
use infermem::{Device, KvCache, KvCacheBuilder, KvLayout};

use crate::model::KeysAndValues;

pub struct Pool {
    /// Each layer's K and V, as `[block, token, head, dim]`.
    layers: Vec<(Tensor, Tensor)>,
}

impl Pool {
    /// Also starts the cache that they are lent to. The other methods must be given that one.
    pub fn new(layout: KvLayout, num_blocks: usize) -> Result<(Self, KvCacheBuilder)> {
        // Block 0 is the null block.
        let shape = [num_blocks + 1, layout.block_size(), layout.num_kv_heads(), layout.head_dim()];
        let (device, mut buffers) = (Device::host(), Vec::new());
        let mut tensor = || {
            let (tensor, buffer) = lent_zeros(&shape, &device)?;
            buffers.push(buffer);
            anyhow::Ok(tensor)
        };
        let layers = layout.layers().iter().map(|_| Ok((tensor()?, tensor()?)));
        let layers = layers.collect::<Result<_>>()?;
        Ok((Self { layers }, KvCache::builder(&device, layout).storage(buffers)))
    }

    /// Copies out the first `len` tokens of a block table. candle has no paged attention on a CPU.
    pub fn read(&self, cache: &KvCache, table: &[u32], len: usize) -> Result<Vec<KeysAndValues>> {
        let table = Tensor::new(table, &Cpu)?;
        let read = |blocks: &Tensor| {
            blocks.index_select(&table, 0)?.flatten_to(1)?.narrow(0, 0, len)?.unsqueeze(0)
        };
        cache.with_storage_claimed(|| {
            self.layers.iter().map(|(k, v)| Ok((read(k)?, read(v)?))).collect()
        })?
    }

    /// Writes each token's K and V to its slot.
    pub fn write(&self, cache: &KvCache, slots: &[i64], new: &[KeysAndValues]) -> Result<()> {
        let write = |blocks: &Tensor, new: &Tensor| {
            let (by_slot, new) = (blocks.flatten_to(1)?, new.squeeze(0)?);
            (0..).zip(slots).try_for_each(|(token, &slot)| {
                by_slot.slice_set(&new.narrow(0, token, 1)?, 0, slot as usize)
            })
        };
        let layer =
            |((k, v), (new_k, new_v)): (&(_, _), &(_, _))| write(k, new_k).and(write(v, new_v));
        Ok(cache.with_storage_claimed(|| self.layers.iter().zip(new).try_for_each(layer))??)
    }
}

/// A tensor, and a buffer over the same memory.
#[expect(unsafe_code)]
fn lent_zeros(shape: &[usize], device: &Device) -> Result<(Tensor, Buffer)> {
    let mut zeros = vec![0f32; shape.iter().product()];
    let (len_bytes, address) = (size_of_val(&zeros[..]), zeros.as_mut_ptr().expose_provenance());
    let tensor = Tensor::from_vec(zeros, shape, &Cpu)?;
    // SAFETY: candle keeps the vector as the tensor's storage and never moves it, and the clone keeps
    // that alive. `Pool` reaches the tensor only while the cache's storage is claimed.
    let buffer =
        unsafe { device.adopt(address, len_bytes, MemoryType::Host, "KV", tensor.clone()) }?;
    Ok((tensor, buffer))
}
