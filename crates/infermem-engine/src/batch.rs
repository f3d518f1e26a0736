//! A step's inputs and outputs, staged on the host and mirrored on the device.

use anyhow::Result;
use infermem::KvCache;
use infermem::device::{Buffer, Stream};
use infermem::dtype::Element;
use infermem::kv::Metadata;
use infermem::pool::MemoryPool;

use crate::blocks::allocate;
use crate::scheduler::Running;

#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub num_tokens: usize,
    pub num_sequences: usize,
    /// Block ids in each row of the block tables.
    pub table_width: usize,
}

#[derive(Debug)]
pub struct Mirrored<T> {
    host: Vec<T>,
    pub device: Buffer,
}

impl<T: Element> Mirrored<T> {
    fn new(pool: &mut MemoryPool, len: usize) -> Result<Self> {
        let [device] = allocate(pool, T::DTYPE, [len])?;
        Ok(Self { host: Vec::new(), device })
    }

    fn resize(&mut self, len: usize) -> &mut [T] {
        self.host.resize(len, T::zeroed());
        &mut self.host
    }

    fn upload(&self, stream: &Stream) -> Result<()> {
        Ok(stream.upload(&self.host, &self.device)?)
    }
}

#[derive(Debug)]
pub struct Batch {
    /// The largest step that the buffers can hold.
    pub capacity: Sizes,
    pub token_ids: Mirrored<u32>,
    pub positions: Mirrored<i64>,
    pub slots: Mirrored<i64>,
    pub cu_seqlens: Mirrored<i32>,
    pub block_tables: Mirrored<i32>,
    pub next_ids: Mirrored<u32>,
}

impl Batch {
    pub fn new(pool: &mut MemoryPool, capacity: Sizes) -> Result<Self> {
        let Sizes { num_tokens, num_sequences, table_width } = capacity;
        Ok(Self {
            capacity,
            token_ids: Mirrored::new(pool, num_tokens)?,
            positions: Mirrored::new(pool, num_tokens)?,
            slots: Mirrored::new(pool, num_tokens)?,
            cu_seqlens: Mirrored::new(pool, num_sequences + 1)?,
            block_tables: Mirrored::new(pool, num_sequences * table_width)?,
            next_ids: Mirrored::new(pool, num_sequences)?,
        })
    }

    /// Has the cache describe the slots that `rows` have reserved, and uploads the step's inputs.
    pub fn upload<'a>(
        &mut self,
        rows: impl Iterator<Item = &'a Running> + Clone,
        cache: &mut KvCache,
        stream: &Stream,
    ) -> Result<Sizes> {
        self.token_ids.host.clear();
        self.token_ids.host.extend(rows.clone().flat_map(Running::chunk));
        let (num_tokens, num_sequences) = (self.token_ids.host.len(), rows.clone().count());
        let longest = rows.clone().map(|row| row.request.tokens.len()).max().unwrap_or(0);
        let table_width = longest.div_ceil(cache.block_size());

        let mut metadata = Metadata::new()
            .block_tables(self.block_tables.resize(num_sequences * table_width), table_width)
            .slot_mapping(self.slots.resize(num_tokens))
            .positions(self.positions.resize(num_tokens))
            .cu_seqlens_q(self.cu_seqlens.resize(num_sequences + 1));
        cache.prepare(rows.map(|row| &row.sequence), &mut metadata)?;

        self.token_ids.upload(stream)?;
        self.positions.upload(stream)?;
        self.slots.upload(stream)?;
        self.cu_seqlens.upload(stream)?;
        self.block_tables.upload(stream)?;
        Ok(Sizes { num_tokens, num_sequences, table_width })
    }

    /// Waits for the step, and gives the token that follows each of its rows.
    pub fn download(&mut self, sizes: Sizes, stream: &Stream) -> Result<&[u32]> {
        self.next_ids.resize(sizes.num_sequences);
        stream.download(&self.next_ids.device, &mut self.next_ids.host)?;
        Ok(&self.next_ids.host)
    }
}
