//! A worker whose bytes depend on the model's head and not on the shard that holds it, as real K and
//! V do. It goes with a [dry](Rig::dry) rig, and knows the formats `Nhd`, `Hnd` and `Mla`.

use infermem::kv::Group;
use infermem::{KvCache, KvFormat, Metadata, Sequence};

use super::rig::{PATIENCE, Rig, hash};

/// The heads of every recurrent state, in the whole model.
pub const STATE_HEADS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct Heads {
    /// Of K and V, in the whole model.
    num_heads: usize,
    /// The rank of the cache's first shard, and the number of ranks, if other caches have the rest.
    ranks: Option<(usize, usize)>,
    /// The one byte to write, in place of hashes.
    ink: Option<u8>,
}

impl Heads {
    pub fn new(num_heads: usize) -> Self {
        Self { num_heads, ranks: None, ink: None }
    }

    pub fn of_rank(self, rank: usize, num_ranks: usize) -> Self {
        Self { ranks: Some((rank, num_ranks)), ..self }
    }

    /// A worker that writes nothing but this byte.
    pub fn of_ink(ink: u8) -> Self {
        Self { ink: Some(ink), ..Self::new(1) }
    }

    /// Computes a prompt that has no hit, and tells how many bytes its last step wrote.
    pub fn prefill(self, rig: &mut Rig, tokens: &[u32]) -> (Sequence, usize) {
        let (seq, mut num_bytes) = (rig.ask(tokens), 0);
        assert_eq!(rig.loaded(&seq, tokens), 0);
        while let start = rig.num_committed(&seq).unwrap()
            && start < tokens.len()
        {
            let end = rig.next_checkpoint(&seq).unwrap().unwrap_or(usize::MAX).min(tokens.len());
            rig.reserve(&seq, end - start).unwrap();
            let mut metadata = Vec::from_iter(rig.groups().iter().map(|_| Metadata::new()));
            rig.prepare([&seq], &mut metadata).unwrap();
            num_bytes = 0;
            self.each_head(rig, &seq, &tokens[..end], start, |bytes, right, _| {
                bytes.copy_from_slice(right);
                num_bytes += right.len();
            });
            rig.commit(&seq, &tokens[start..end]).unwrap();
        }
        (seq, num_bytes)
    }

    /// As [`prefill`](Self::prefill), but it ends the sequence and flushes.
    pub fn persist(self, rig: &mut Rig, tokens: &[u32]) -> usize {
        let (seq, num_bytes) = self.prefill(rig, tokens);
        rig.release(seq).unwrap();
        rig.flush(PATIENCE).unwrap();
        num_bytes
    }

    /// Waits for a sequence, checks every head that it gets, and tells how many tokens that is.
    pub fn loaded(self, rig: &mut Rig, seq: &Sequence, tokens: &[u32]) -> usize {
        let hit = rig.loaded(seq, tokens);
        self.each_head(rig, seq, &tokens[..hit], 0, |bytes, right, place| {
            assert_eq!(bytes, right, "(layer, tensor, head, tokens) = {place:?}");
        });
        hit
    }

    /// The hit that a prompt gets, which is not computed further.
    pub fn hit(self, rig: &mut Rig, tokens: &[u32]) -> usize {
        let seq = rig.ask(tokens);
        let hit = self.loaded(rig, &seq, tokens);
        rig.release(seq).unwrap();
        hit
    }

    /// Gives `visit` the bytes of each head of each token from `start` on, with the right ones and their
    /// place. Nothing else may be using the cache's memory.
    fn each_head(
        self,
        cache: &KvCache,
        seq: &Sequence,
        tokens: &[u32],
        start: usize,
        mut visit: impl FnMut(&mut [u8], &[u8], [usize; 4]),
    ) {
        let (first_rank, num_ranks) = self.ranks.unwrap_or((0, cache.num_shards()));
        let (layout, block_size) = (cache.layout(), cache.layout().block_size());
        let layers = 0..layout.layers().len();
        for (shard, layer) in (0..cache.num_shards())
            .flat_map(|shard| layers.clone().map(move |layer| (shard, layer)))
        {
            let stream = cache.stream(shard).unwrap();
            for (index, tensor) in cache.tensors(shard, layer).iter().enumerate() {
                let is_state = matches!(cache.groups()[tensor.group()], Group::Recurrent { .. });
                let all_heads = if is_state { STATE_HEADS } else { self.num_heads };
                let first_head = (first_rank + shard) * all_heads / num_ranks;
                let (table, shape) =
                    (cache.block_table(seq, tensor.group()).unwrap(), &tensor.shape()[1..]);
                // A block's heads, and how many heads' worth of bytes lie between tokens and between heads.
                let (num_heads, token_stride, head_stride) = match layout.format() {
                    _ if is_state => (shape[0], 0, 1),
                    KvFormat::Nhd => (shape[1], shape[1], 1),
                    KvFormat::Hnd => (shape[0], 1, block_size),
                    KvFormat::Mla => (1, 1, 0),
                    other => panic!("no formula for {other:?}"),
                };
                let num_slots = if is_state { num_heads } else { num_heads * block_size };
                let len =
                    shape.iter().product::<usize>() * tensor.dtype().size_in_bytes() / num_slots;

                let mut bytes: Vec<u8> = tensor.buffer().typed().unwrap().to_vec(stream).unwrap();
                for token in
                    if is_state { tokens.len().saturating_sub(1) } else { start }..tokens.len()
                {
                    let block = table[if is_state { 0 } else { token / block_size }];
                    for head in (0..num_heads).filter(|_| !block.is_null()) {
                        let slot = token % block_size * token_stride + head * head_stride;
                        let offset = block.index() * tensor.block_stride_bytes() + slot * len;
                        let place = [layer, index, first_head + head, token + 1];
                        let right = match self.ink {
                            Some(ink) => vec![ink; len],
                            None => head_bytes(place, tokens).take(len).collect(),
                        };
                        visit(&mut bytes[offset..][..len], &right, place);
                    }
                }
                stream.upload(&bytes, tensor.buffer()).unwrap();
            }
        }
    }
}

/// The bytes that belong at a place: a layer, a tensor, a head and a number of tokens.
pub fn head_bytes(place: [usize; 4], tokens: &[u32]) -> impl Iterator<Item = u8> {
    hash((place, &tokens[..place[3]])).to_le_bytes().into_iter().cycle()
}
