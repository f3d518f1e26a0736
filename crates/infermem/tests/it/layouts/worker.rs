//! A worker for any model, which finds every element by index formulas of its own.
//!
//! Each entry holds a hash of its place in the model and of all the tokens up to its last. A step
//! first checks every entry that its kernels would read, so a lost or misplaced byte shows.

use std::ops::Range;

use infermem::kv::{Group, Media};
use infermem::model::{Array, LayerSpec, Span};
use infermem::{DType, KvCache, KvFormat, KvLayout, KvTensor, Metadata, Prompt, Sequence};

use crate::tiers::rig::{Rig, hash, ready};

pub const BLOCK_SIZE: usize = 8;
const ENCODER_TOKENS: usize = 13;

/// An array, in the worker's own terms.
#[derive(Clone, Copy, Debug)]
pub enum Kept {
    Kv { heads: usize, k: usize, v: usize, dtype: DType },
    Latent { dim: usize, tokens: usize, dtype: DType },
    PerToken { heads: usize, dtype: DType },
    PerBlock { heads: usize, dim: usize, dtype: DType },
}

#[derive(Clone, Debug)]
pub enum Keeps {
    Own(Vec<(Span, Kept)>),
    Shared(usize),
}

#[derive(Clone, Debug)]
pub struct Model {
    pub layers: Vec<Keeps>,
    pub format: KvFormat,
}

/// The elements of one entry in one tensor.
struct Entry {
    tensor: usize,
    /// Their indices within the block.
    elements: Vec<usize>,
}

impl Kept {
    fn array(self) -> Array {
        match self {
            Self::Kv { heads, k, v, dtype } => Array::kv(heads, k, dtype).with_value_dim(v),
            Self::Latent { dim, tokens, dtype } => {
                Array::latent("latent", dim, dtype).with_tokens_per_entry(tokens)
            }
            Self::PerToken { heads, dtype } => Array::per_token("scale", &[heads], dtype),
            Self::PerBlock { heads, dim, dtype } => Array::per_block("state", &[heads, dim], dtype),
        }
    }

    fn num_heads(self) -> usize {
        match self {
            Self::Kv { heads, .. }
            | Self::PerToken { heads, .. }
            | Self::PerBlock { heads, .. } => heads,
            Self::Latent { .. } => 1,
        }
    }

    fn tokens_per_entry(self) -> usize {
        match self {
            Self::Kv { .. } | Self::PerToken { .. } => 1,
            Self::Latent { tokens, .. } => tokens,
            Self::PerBlock { .. } => BLOCK_SIZE,
        }
    }

    /// Where a block's entry `t` lies, in each of the array's tensors.
    fn locate(self, format: KvFormat, num_shards: usize, t: usize) -> Vec<Entry> {
        let entry =
            |tensor, heads: usize, dim: usize, index: &dyn Fn(usize, usize, usize) -> usize| {
                let heads = heads.div_ceil(num_shards);
                let elements =
                    (0..heads * dim).map(|at| index(heads, at / dim, at % dim)).collect();
                Entry { tensor, elements }
            };
        let nhd = |tensor, heads, dim| entry(tensor, heads, dim, &|n, h, d| (t * n + h) * dim + d);
        let hnd = |tensor, heads, dim| {
            entry(tensor, heads, dim, &|_, h, d| (h * BLOCK_SIZE + t) * dim + d)
        };
        match (self, format) {
            (Self::Kv { heads, k, v, .. }, KvFormat::Nhd) => {
                vec![nhd(0, heads, k), nhd(1, heads, v)]
            }
            (Self::Kv { heads, k, v, .. }, KvFormat::Hnd) => {
                vec![hnd(0, heads, k), hnd(1, heads, v)]
            }
            (Self::Kv { heads, k, v, .. }, KvFormat::PackedNhd) => vec![nhd(0, heads, k + v)],
            (Self::Kv { heads, k, v, .. }, KvFormat::PackedHnd) => vec![hnd(0, heads, k + v)],
            (Self::Kv { .. }, other) => panic!("no formula for {other:?}"),
            (Self::Latent { dim, .. }, _) => vec![nhd(0, 1, dim)],
            (Self::PerToken { heads, .. }, _) => vec![nhd(0, heads, 1)],
            (Self::PerBlock { heads, dim, .. }, _) => vec![nhd(0, heads, dim)],
        }
    }
}

/// The earlier tokens that the token at `position` attends to.
fn attended(span: Span, position: usize) -> Vec<usize> {
    let is_read = |&earlier: &usize| match span {
        Span::Full => true,
        Span::Window { window_tokens } => position - earlier < window_tokens,
        Span::SinkWindow { sink_tokens, window_tokens } => {
            earlier < sink_tokens || position - earlier < window_tokens
        }
        Span::Chunked { chunk_tokens } => earlier / chunk_tokens == position / chunk_tokens,
        Span::Recurrent => earlier + 1 == position,
        other => panic!("no rule for {other:?}"),
    };
    (0..position).filter(is_read).collect()
}

impl Model {
    pub fn layout(&self) -> KvLayout {
        let spec = |keeps: &Keeps| match keeps {
            Keeps::Own(arrays) => arrays
                .iter()
                .fold(LayerSpec::none(), |spec, (span, kept)| spec.with(*span, [kept.array()])),
            Keeps::Shared(layer) => LayerSpec::shared(*layer),
        };
        KvLayout::from_specs(self.layers.iter().map(spec))
            .with_format(self.format)
            .with_block_size(BLOCK_SIZE)
            .with_checkpoint_tokens(BLOCK_SIZE)
    }

    /// Gives `visit` each tensor, with the offsets and the right bytes of the entries that hold the
    /// tokens at `positions`.
    fn each_tensor(
        &self,
        cache: &KvCache,
        seq: &Sequence,
        tokens: &[u32],
        positions: impl Fn(Span) -> Vec<usize>,
        visit: impl Fn(&mut [u8], &[u8], &str),
    ) {
        let num_shards = cache.num_shards();
        for (shard, layer) in
            (0..num_shards).flat_map(|s| (0..self.layers.len()).map(move |l| (s, l)))
        {
            let owner = if let Keeps::Shared(owner) = self.layers[layer] { owner } else { layer };
            let Keeps::Own(arrays) = &self.layers[owner] else { unreachable!() };
            let (mut tensors, stream) = (cache.tensors(shard, layer), cache.stream(shard).unwrap());
            for (index, &(span, kept)) in arrays.iter().enumerate() {
                let own: &[KvTensor];
                (own, tensors) = tensors.split_at(kept.locate(self.format, num_shards, 0).len());
                for (number, tensor) in own.iter().enumerate() {
                    let table = cache.block_table(seq, tensor.group()).unwrap();
                    let (size, per) = (tensor.dtype().size_in_bytes(), kept.tokens_per_entry());
                    let mut bytes: Vec<u8> =
                        tensor.buffer().typed().unwrap().to_vec(stream).unwrap();
                    for at in positions(span) {
                        let (block, end) = match span {
                            Span::Recurrent => (table[0], tokens.len()),
                            Span::Cross => (table[at / BLOCK_SIZE], 0),
                            _ => (
                                table[at / BLOCK_SIZE],
                                (at + 1).next_multiple_of(per).min(tokens.len()),
                            ),
                        };
                        let entries = kept.locate(self.format, num_shards, at % BLOCK_SIZE / per);
                        let entry = entries.iter().find(|entry| entry.tensor == number).unwrap();
                        // Shards that repeat a head compute the same bytes for it.
                        let head = shard * kept.num_heads() / num_shards;
                        let seed = hash((head, owner, index, number, &tokens[..end]));
                        let place = format!("layer {layer}'s {} at {at}", tensor.name());
                        for (count, element) in entry.elements.iter().enumerate() {
                            let offset =
                                block.index() * tensor.block_stride_bytes() + element * size;
                            visit(
                                &mut bytes[offset..][..size],
                                &hash((seed, count)).to_le_bytes()[..size],
                                &place,
                            );
                        }
                    }
                    stream.upload(&bytes, tensor.buffer()).unwrap();
                }
            }
            assert!(tensors.is_empty(), "layer {layer} has tensors that it did not ask for");
        }
    }

    fn step(&self, cache: &mut KvCache, seq: &Sequence, tokens: &[u32], new: Range<usize>) {
        cache.reserve(seq, new.len()).unwrap();
        let (encoded, is_encoding) =
            (Vec::from_iter(0..ENCODER_TOKENS), cache.needs_encoder(seq).unwrap());
        let read = |span| match span {
            Span::Cross if is_encoding => Vec::new(),
            Span::Cross => encoded.clone(),
            _ => attended(span, new.start),
        };
        let written = |span| match span {
            Span::Cross if is_encoding => encoded.clone(),
            Span::Cross => Vec::new(),
            _ => new.clone().collect(),
        };
        let mut metadata = Vec::from_iter(cache.groups().iter().map(|_| Metadata::new()));
        cache.prepare([seq], &mut metadata).unwrap();
        let check =
            |actual: &mut [u8], right: &[u8], place: &str| assert_eq!(actual, right, "{place}");
        self.each_tensor(cache, seq, &tokens[..new.start], read, check);
        let write = |bytes: &mut [u8], right: &[u8], _: &str| bytes.copy_from_slice(right);
        self.each_tensor(cache, seq, &tokens[..new.end], written, write);
        cache.commit(seq, &tokens[new]).unwrap();
    }

    /// Computes the rest of `tokens`, in steps that end with a block.
    pub fn compute(&self, rig: &mut Rig, seq: &Sequence, tokens: &[u32]) {
        while let start = rig.num_committed(seq).unwrap()
            && start < tokens.len()
        {
            let end = (start + 1).next_multiple_of(BLOCK_SIZE).min(tokens.len());
            self.step(rig, seq, tokens, start..end);
        }
    }

    /// Waits for a sequence's load, computes the rest, and tells how many tokens it did not compute.
    pub fn resume(&self, rig: &mut Rig, seq: &Sequence, tokens: &[u32]) -> usize {
        let hit = rig.until(|cache| ready(cache.poll_load(seq).unwrap()));
        self.compute(rig, seq, tokens);
        hit
    }

    /// Forks in the middle of a block, and takes the branches through a swap, a tier and a hand-off.
    /// The caches share a tier, and start empty.
    pub fn exercise(&self, [mut first, mut second, mut third]: [Rig; 3]) {
        let prompt = Vec::from_iter(1..=3 * BLOCK_SIZE as u32 + 3);
        let with = |more: &[u32]| [&prompt[..], more].concat();
        let is_cross = first.groups().contains(&Group::Cross);
        let media =
            Vec::from_iter(is_cross.then(|| Media::new(0..1, b"audio").encoded(ENCODER_TOKENS)));
        let parent = first.admit(Prompt::new(&prompt).media(&media)).unwrap();
        assert_eq!(self.resume(&mut first, &parent, &prompt), 0);
        first.flush(crate::tiers::rig::PATIENCE).unwrap();
        let fork = first.fork(&parent).unwrap();
        self.compute(&mut first, &fork, &with(&[100, 101]));
        self.compute(&mut first, &parent, &with(&[200]));
        self.compute(&mut first, &fork, &with(&[100, 101, 102]));

        // The partial block is in no prefix cache, so its bytes must come from the swap space.
        let swapped = first.swap_out(&parent).unwrap();
        first.release(parent).unwrap();
        first.settle();
        let other = first.fork(&fork).unwrap();
        self.compute(&mut first, &other, &with(&[100, 101, 102, 7]));
        let parent = first.swap_in(&swapped).unwrap();
        assert_eq!(self.resume(&mut first, &parent, &with(&[200, 201])), prompt.len() + 1);

        let loaded = second.admit(Prompt::new(&prompt).media(&media)).unwrap();
        assert_eq!(self.resume(&mut second, &loaded, &prompt), 3 * BLOCK_SIZE);

        let (imported, _) = third.import(&first.message_of(&fork)).unwrap();
        let tokens = with(&[100, 101, 102, 103]);
        assert_eq!(self.resume(&mut third, &imported, &tokens), prompt.len() + 3);
    }
}
