//! A model whose blocks are filled an element at a time, by index formulas of its own.

use infermem_dtype::DType::{self, BF16, F32, U8};
use infermem_model::{Array, KvFormat, KvLayout, Layer, LayerSpec, Span};

pub const FORMATS: [KvFormat; 8] = [
    KvFormat::Nhd,
    KvFormat::Hnd,
    KvFormat::FusedNhd,
    KvFormat::FusedHnd,
    KvFormat::Split,
    KvFormat::Mla,
    KvFormat::PackedNhd,
    KvFormat::PackedHnd,
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Kv {
        value_dim: usize,
    },
    Latent,
    PerToken,
    PerBlock,
    /// A short form's state, of `dim` bytes on all shards together.
    Opaque,
}

/// An array, in the test's own terms.
#[derive(Clone, Copy, Debug)]
struct Kept {
    kind: Kind,
    heads: usize,
    dim: usize,
    dtype: DType,
    tokens_per_entry: usize,
    is_replicated: bool,
}

/// What one byte of a block stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Byte {
    layer: usize,
    array: usize,
    /// The first token of its entry, unless there is one entry a block.
    pub token: Option<usize>,
    /// Among the whole model's.
    head: usize,
    /// Within the head, V's after K's.
    byte: usize,
}

/// For each group, each byte of a block. Padding stands for nothing.
pub type Blocks = Vec<Vec<Option<Byte>>>;

#[derive(Debug)]
pub struct Model {
    pub layout: KvLayout,
    /// The arrays of each layer's own, in the order of its tensors.
    layers: Vec<Vec<Kept>>,
}

impl Kept {
    fn new(kind: Kind, heads: usize, dim: usize, dtype: DType) -> Self {
        Self { kind, heads, dim, dtype, tokens_per_entry: 1, is_replicated: false }
    }

    fn random(rng: &mut fastrand::Rng, span: Span, heads: usize, format: KvFormat) -> Self {
        let (dtype, dim) = (rng.choice([U8, BF16, F32]).unwrap(), rng.usize(1..6));
        let mut kept = match rng.u8(..5) {
            _ if span == Span::Recurrent => Self::new(Kind::PerBlock, heads, dim, dtype),
            0 => Self::new(Kind::PerBlock, heads, dim, dtype),
            1 => Self::new(Kind::PerToken, heads, dim, dtype),
            2 => Self::new(Kind::Latent, 1, dim, dtype),
            _ => {
                let dim = head_dim(rng, format, dtype);
                let is_fused = matches!(format, KvFormat::FusedNhd | KvFormat::FusedHnd);
                let value_dim = if is_fused { dim } else { rng.usize(1..6) };
                Self::new(Kind::Kv { value_dim }, heads, dim, dtype)
            }
        };
        if kept.kind != Kind::PerBlock {
            kept.tokens_per_entry = rng.choice([1, 1, 2, 4]).unwrap();
        }
        Self { is_replicated: rng.u8(..6) == 0, ..kept }
    }

    fn array(self) -> Array {
        let Self { heads, dim, dtype, .. } = self;
        let array = match self.kind {
            Kind::Kv { value_dim } => Array::kv(heads, dim, dtype).with_value_dim(value_dim),
            Kind::Latent => Array::latent("latent", dim, dtype),
            Kind::PerToken => Array::per_token("scale", &[heads, dim], dtype),
            Kind::PerBlock | Kind::Opaque => Array::per_block("state", &[heads, dim], dtype),
        };
        let array = array.with_tokens_per_entry(self.tokens_per_entry);
        if self.is_replicated { array.replicated() } else { array }
    }

    /// The tensor and the index of element `d` of head `h` in entry `t`, among `n` heads and `len`
    /// entries. V's elements follow K's.
    fn locate(self, format: KvFormat, [t, len, h, n, d]: [usize; 5]) -> (usize, usize) {
        let (nhd, hnd, k) = (t * n + h, h * len + t, self.dim);
        let Kind::Kv { value_dim: v } = self.kind else { return (0, nhd * k + d) };
        let (half, dim, e) = if d < k { (0, k, d) } else { (1, v, d - k) };
        let x = 16 / self.dtype.size_in_bytes();
        match format {
            KvFormat::Nhd | KvFormat::Mla => (half, nhd * dim + e),
            KvFormat::Hnd => (half, hnd * dim + e),
            KvFormat::FusedNhd => (0, (half * len * n + nhd) * k + e),
            KvFormat::FusedHnd => (0, (half * len * n + hnd) * k + e),
            KvFormat::Split if half == 0 => (0, ((h * (k / x) + e / x) * len + t) * x + e % x),
            KvFormat::Split => (1, (h * v + e) * len + t),
            KvFormat::PackedNhd => (0, nhd * (k + v) + d),
            KvFormat::PackedHnd => (0, hnd * (k + v) + d),
            other => panic!("no formula for {other:?}"),
        }
    }

    /// A shard's heads, and the elements in each.
    fn on_shard(self, shard: usize, num_shards: usize) -> (Vec<usize>, usize) {
        let dim = match self.kind {
            Kind::Opaque => return (vec![shard], self.dim.div_ceil(num_shards)),
            Kind::Kv { value_dim } => self.dim + value_dim,
            Kind::Latent | Kind::PerToken | Kind::PerBlock => self.dim,
        };
        let is_held = |&head: &usize| match self.heads >= num_shards {
            _ if self.is_replicated => true,
            true => head / (self.heads / num_shards) == shard,
            false => shard / (num_shards / self.heads) == head,
        };
        ((0..self.heads).filter(is_held).collect(), dim)
    }
}

fn head_dim(rng: &mut fastrand::Rng, format: KvFormat, dtype: DType) -> usize {
    match format {
        KvFormat::Split => rng.usize(1..3) * 16 / dtype.size_in_bytes(),
        _ => rng.usize(1..6),
    }
}

impl Model {
    /// Full and window layers, and states if asked, with heads from `head_counts`.
    pub fn short(
        rng: &mut fastrand::Rng,
        format: KvFormat,
        head_counts: &[usize],
        has_states: bool,
    ) -> Self {
        let (heads, dim) = (*rng.choice(head_counts).unwrap(), head_dim(rng, format, BF16));
        let kind = if format == KvFormat::Mla { Kind::Latent } else { Kind::Kv { value_dim: dim } };
        let state_bytes = rng.usize(1..400);
        let kinds =
            [Layer::Full, Layer::Window { window_tokens: 5 }, Layer::Recurrent { state_bytes }];
        let kinds = &kinds[..if has_states { 3 } else { 2 }];
        let pattern = Vec::from_iter((0..rng.usize(1..9)).map(|_| *rng.choice(kinds).unwrap()));
        let kept = |layer: &Layer| match layer {
            Layer::Recurrent { .. } => vec![Kept::new(Kind::Opaque, 1, state_bytes, U8)],
            _ => vec![Kept::new(kind, heads, dim, BF16)],
        };
        let layers = pattern.iter().map(kept).collect();
        let layout = KvLayout::new(pattern.len(), heads, dim, BF16).with_layers(pattern);
        Self { layout: layout.with_format(format).with_block_size(rng.usize(1..6)), layers }
    }

    /// Layers in their own sizes, of which some share a cache, keep several spans or keep nothing.
    pub fn from_specs(rng: &mut fastrand::Rng, format: KvFormat, head_counts: &[usize]) -> Self {
        let mut spans =
            [Span::Full, Span::Window { window_tokens: 5 }, Span::Cross, Span::Recurrent];
        let (mut specs, mut layers) = (Vec::new(), Vec::new());
        for layer in 0..rng.usize(1..8) {
            let is_shared = layer > 0 && rng.u8(..5) == 0;
            let mut spec = if is_shared { LayerSpec::shared(0) } else { LayerSpec::none() };
            let mut own = Vec::new();
            rng.shuffle(&mut spans);
            for &span in &spans[..rng.usize(usize::from(layer == 0)..3)] {
                let heads = *rng.choice(head_counts).unwrap();
                for _ in 0..rng.usize(1..3) {
                    let kept = Kept::random(rng, span, heads, format);
                    spec = spec.with(span, [kept.array()]);
                    own.push(kept);
                }
            }
            specs.push(spec);
            layers.push(own);
        }
        let layout = KvLayout::from_specs(specs).with_block_size(4 * rng.usize(1..3));
        Self { layout: layout.with_format(format), layers }
    }

    /// What each byte of a shard's blocks stands for.
    pub fn blocks(&self, shard: usize, num_shards: usize) -> Blocks {
        let placement = self.layout.shard(num_shards).unwrap().placement().unwrap();
        let mut blocks = vec![vec![None; placement.bytes_per_block()]; placement.groups().len()];
        for (layer, spec) in self.layout.specs().iter().enumerate() {
            let mut first = spec.source().map_or(0, |source| placement.tensors(source).len());
            for (array, &kept) in self.layers[layer].iter().enumerate() {
                let (heads, dim) = kept.on_shard(shard, num_shards);
                let has_tokens = !matches!(kept.kind, Kind::PerBlock | Kind::Opaque);
                let per = if has_tokens { kept.tokens_per_entry } else { self.layout.block_size() };
                let (len, n) = (self.layout.block_size() / per, heads.len());
                let (size, mut num_tensors) = (kept.dtype.size_in_bytes(), 0);
                for at in 0..len * n * dim * size {
                    let (t, h, byte) =
                        (at / (n * dim * size), at / (dim * size) % n, at % (dim * size));
                    let (tensor, index) =
                        kept.locate(self.layout.format(), [t, len, h, n, byte / size]);
                    let place = &placement.tensors(layer)[first + tensor];
                    let offset = place.offset_bytes + index * size + byte % size;
                    let token = has_tokens.then_some(t * per);
                    let meaning = Byte { layer, array, token, head: heads[h], byte };
                    assert_eq!(blocks[place.group][offset].replace(meaning), None);
                    num_tensors = num_tensors.max(tensor + 1);
                }
                first += num_tensors;
            }
            assert_eq!(first, placement.tensors(layer).len());
        }
        blocks
    }
}
