//! What would be one rank's process: its memory, its worker, and the pipes to and from it.

use std::collections::VecDeque;
use std::sync::Arc;

use infermem::device::{Buffer, Stream, StreamMode};
use infermem::kv::Group;
use infermem::model::Placement;
use infermem::tier::{Plan, TierConfig, Worker};
use infermem::wire::{Decoder, Encoder, Message};
use infermem::{KvFormat, KvLayout, StridedBuffer};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::heads::head_bytes;
use super::rig::BLOCK_SIZE;
use super::store::TestStore;
use crate::device;

pub const NUM_RANKS: usize = 2;
pub const NUM_BLOCKS: usize = 16;
/// Between one block and the next, as in an engine that keeps something else there.
const GAP_BYTES: usize = 32;

pub fn encode(value: &impl Serialize) -> Message {
    Encoder::new().encode(value).unwrap()
}

pub fn decode<T: DeserializeOwned>(message: &Message) -> T {
    Decoder::new().decode(message).unwrap()
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    Plan(Plan),
    Batch(Batch),
}

/// Make the `copies`, check the K and V of the tokens before `start`, and write those of the rest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Batch {
    pub copies: Vec<(usize, usize)>,
    pub tokens: Vec<u32>,
    pub start: usize,
    /// By layer group.
    pub tables: Vec<Vec<usize>>,
}

pub struct Rank {
    pub worker: Worker,
    /// While it is stalled, its orders wait in the `inbox` and it reports nothing.
    pub is_stalled: bool,
    /// While it is muted, its reports wait in the `outbox`.
    pub is_muted: bool,
    pub inbox: VecDeque<Message>,
    pub outbox: Vec<Message>,
    /// Those that it has run.
    pub batches: Vec<Batch>,
    rank: usize,
    layout: KvLayout,
    placement: Placement,
    stream: Stream,
    memory: Buffer,
}

impl Rank {
    pub fn new(
        rank: usize,
        layout: &KvLayout,
        config: &TierConfig,
        store: &Arc<TestStore>,
    ) -> Self {
        let placement = layout.sharding(NUM_RANKS).unwrap().placement().clone();
        let (device, block_bytes) = (device(), placement.bytes_per_block());
        let (stream, stride_bytes) =
            (device.stream(StreamMode::Queued).unwrap(), block_bytes + GAP_BYTES);
        let memory = device.alloc((1 + NUM_BLOCKS) * stride_bytes, "blocks").unwrap();
        stream.memset(&memory, 0xEE).unwrap();
        let buffers = [StridedBuffer::new(memory.clone(), block_bytes, stride_bytes)];
        let builder = Worker::builder(config).rank(rank, &stream, buffers).store(Arc::clone(store));
        Self {
            worker: builder.build().unwrap(),
            is_stalled: false,
            is_muted: false,
            inbox: VecDeque::new(),
            outbox: Vec::new(),
            batches: Vec::new(),
            rank,
            layout: layout.clone(),
            placement,
            stream,
            memory,
        }
    }

    /// Carries out its orders, and gives the reports that reach the scheduler.
    pub fn run(&mut self) -> Vec<Message> {
        while !self.is_stalled
            && let Some(order) = self.inbox.pop_front()
        {
            match decode(&order) {
                Order::Plan(plan) => {
                    self.worker.start(&plan).unwrap();
                    self.outbox.push(encode(&self.worker.poll()));
                }
                Order::Batch(batch) => {
                    self.forward(&batch);
                    self.batches.push(batch);
                }
            }
        }
        if self.is_muted { Vec::new() } else { std::mem::take(&mut self.outbox) }
    }

    pub fn block(&self, id: usize) -> Buffer {
        let block_bytes = self.placement.bytes_per_block();
        let first = id * (block_bytes + GAP_BYTES);
        self.memory.slice(first..first + block_bytes).unwrap()
    }

    fn forward(&self, Batch { copies, tokens, start, tables }: &Batch) {
        for &(from, to) in copies {
            self.stream.copy(&self.block(from), &self.block(to)).unwrap();
        }
        for layer in 0..self.placement.num_layers() {
            for (index, place) in self.placement.tensors(layer).iter().enumerate() {
                let first = match self.placement.groups()[place.group] {
                    Group::Window { window_tokens } => (start + 1).saturating_sub(window_tokens),
                    _ => 0,
                };
                let num_heads =
                    if self.layout.format() == KvFormat::Mla { 1 } else { place.shape[1] };
                let row_bytes = place.len_bytes() / BLOCK_SIZE;
                let row = |token: usize| {
                    let first_head = self.rank * self.layout.num_kv_heads() / NUM_RANKS;
                    (first_head..first_head + num_heads).flat_map(move |head| {
                        head_bytes([layer, index, head, token + 1], tokens)
                            .take(row_bytes / num_heads)
                    })
                };
                // Only the rows in question, since a transfer may be using the others.
                let rows = Vec::from_iter(first..tokens.len());
                for rows in rows.chunk_by(|_, next| next % BLOCK_SIZE > 0 && next != start) {
                    let block = self.block(tables[place.group][rows[0] / BLOCK_SIZE]);
                    let offset = place.offset_bytes + rows[0] % BLOCK_SIZE * row_bytes;
                    let memory = block.slice(offset..).unwrap();
                    let right = Vec::from_iter(rows.iter().flat_map(|&token| row(token)));
                    if rows[0] < *start {
                        let mut actual = vec![0u8; right.len()];
                        self.stream.download(&memory, &mut actual).unwrap();
                        assert_eq!(actual, right, "rank {}, {rows:?} of {tokens:?}", self.rank);
                    } else {
                        self.stream.upload(&right, &memory).unwrap();
                    }
                }
            }
        }
    }
}
