//! One thing that a layer keeps, and the tensors that hold it.

use crate::{DType, LayoutError, error::check, kv, layout::MAX_DIMENSION};

/// The most bytes in one entry of an array, or in a state.
pub(crate) const MAX_ENTRY_BYTES: usize = 1 << 31;
/// The split format's keys are packed in vectors of this size, and tensors are aligned to it.
pub(crate) const VECTOR_BYTES: usize = 16;

/// The order of the dimensions in an attention layer's storage, which its kernels dictate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum KvFormat {
    /// K and V are each `[block, token, head, dim]`, as FlashAttention takes them. FlashAttention 2
    /// needs a [block size](crate::KvLayout::with_block_size) that is a multiple of 256, and
    /// candle-flash-attn a multiple of 32.
    #[default]
    Nhd,
    /// K and V are each `[block, head, token, dim]`.
    Hnd,
    /// One tensor, `[block, 2, token, head, dim]`, as FlashInfer takes it.
    FusedNhd,
    /// One tensor, `[block, 2, head, token, dim]`.
    FusedHnd,
    /// K is `[block, head, dim / x, token, x]` and V is `[block, head, dim, token]`, where `x`
    /// elements make 16 bytes. This is what vLLM's classic paged attention takes.
    Split,
    /// One tensor, `[block, token, head × dim]`: the latent of multi-head latent attention.
    Mla,
    /// One tensor, `[block, token, head, 2 × dim]`, where a head's K comes before its V. This is
    /// vLLM's layout `LBNHC`.
    PackedNhd,
    /// One tensor, `[block, head, token, 2 × dim]`, where a head's K comes before its V. This is
    /// vLLM's layout `LBHNC`.
    PackedHnd,
}

/// One thing that a layer keeps: K and V, a latent, a scale, a state.
///
/// Under tensor parallelism the first dimension of its shape counts as heads. They are divided among
/// the shards, or repeated if there are more shards than heads.
///
/// ```
/// use infermem_dtype::DType::{BF16, F8E4M3Fn, F32};
/// use infermem_model::Array;
///
/// let narrow_values = Array::kv(4, 192, BF16).with_value_dim(128);
/// let fp8 = [Array::kv(8, 128, F8E4M3Fn), Array::per_block("scales", &[8, 2], F32)];
/// let compressed = Array::latent("indexer", 128, BF16).with_tokens_per_entry(4);
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Array {
    name: String,
    kind: Kind,
    /// Of one entry. For K and V it is that of K.
    shape: Vec<usize>,
    dtype: DType,
    value_dim: Option<usize>,
    tokens_per_entry: usize,
    is_replicated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Kind {
    Kv,
    Latent,
    PerToken,
    PerBlock,
}

/// One block of one tensor.
pub(crate) struct Piece<'a> {
    pub(crate) name: &'a str,
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
    /// The dimension that counts entries, unless there is one entry a block.
    pub(crate) token_axis: Option<usize>,
    /// Where the array's first dimension stands, which counts as heads.
    pub(crate) head_axis: usize,
}

impl Piece<'_> {
    pub(crate) fn len_bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size_in_bytes()
    }
}

impl Array {
    fn new(name: &str, kind: Kind, shape: &[usize], dtype: DType) -> Self {
        let (name, shape) = (name.to_owned(), shape.to_vec());
        Self {
            name,
            kind,
            shape,
            dtype,
            value_dim: None,
            tokens_per_entry: 1,
            is_replicated: false,
        }
    }

    /// K and V for each token, in the layout's [`KvFormat`]. Its tensors are called `k` and `v`, or
    /// `kv` if the format has only one.
    pub fn kv(num_kv_heads: usize, head_dim: usize, dtype: DType) -> Self {
        Self::new("kv", Kind::Kv, &[num_kv_heads, head_dim], dtype)
    }

    /// One vector for each token, `[block, token, dim]`, of which every shard has all: the latent of
    /// multi-head latent attention, or an indexer's key. Like K and V, it follows
    /// [`KvLayout::with_dtype`](crate::KvLayout::with_dtype).
    pub fn latent(name: &str, dim: usize, dtype: DType) -> Self {
        Self::new(name, Kind::Latent, &[dim], dtype).replicated()
    }

    /// Anything else for each token, such as a scale: `[block, token, ..shape]`.
    pub fn per_token(name: &str, shape: &[usize], dtype: DType) -> Self {
        Self::new(name, Kind::PerToken, shape, dtype)
    }

    /// Something for each block, `[block, ..shape]`: a scale, or a part of a
    /// [recurrent](crate::Span::Recurrent) state.
    pub fn per_block(name: &str, shape: &[usize], dtype: DType) -> Self {
        Self::new(name, Kind::PerBlock, shape, dtype)
    }

    /// Gives V of [`kv`](Self::kv) another width than K. The fused formats cannot hold that.
    pub fn with_value_dim(self, value_dim: usize) -> Self {
        let is_same = self.kind == Kind::Kv && self.shape[1] == value_dim;
        Self { value_dim: (!is_same).then_some(value_dim), ..self }
    }

    /// Keeps one entry for this many tokens, so that the `token` dimension is as many times
    /// shorter. The block size must be a multiple of it.
    pub fn with_tokens_per_entry(self, tokens_per_entry: usize) -> Self {
        Self { tokens_per_entry, ..self }
    }

    /// Gives every shard all of the array.
    pub fn replicated(self) -> Self {
        Self { is_replicated: true, ..self }
    }

    /// What the array is called.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The tokens that one entry stands for.
    pub fn tokens_per_entry(&self) -> usize {
        self.tokens_per_entry
    }

    /// The elements in one entry, K and V together.
    pub fn num_elements(&self) -> usize {
        match self.kind {
            Kind::Kv => {
                self.shape[0].saturating_mul(self.shape[1].saturating_add(self.value_dim()))
            }
            Kind::Latent | Kind::PerToken | Kind::PerBlock => {
                self.shape.iter().fold(1, |len, &dim| len.saturating_mul(dim))
            }
        }
    }

    pub(crate) fn entry_bytes(&self) -> usize {
        self.num_elements().saturating_mul(self.dtype.size_in_bytes())
    }

    fn value_dim(&self) -> usize {
        self.value_dim.unwrap_or(self.shape[1])
    }

    /// The heads and their size, if the array is K and V or a latent.
    pub(crate) fn heads(&self) -> Option<(usize, usize)> {
        match self.kind {
            Kind::Kv => Some((self.shape[0], self.shape[1])),
            Kind::Latent => Some((1, self.shape[0])),
            Kind::PerToken | Kind::PerBlock => None,
        }
    }

    pub(crate) fn set_kv_dtype(&mut self, dtype: DType) {
        if self.heads().is_some() {
            self.dtype = dtype;
        }
    }

    pub(crate) fn shard(&mut self, num_shards: usize) -> Result<(), LayoutError> {
        if let Some(num_heads) = self.shape.first_mut().filter(|_| !self.is_replicated) {
            *num_heads = shard_heads(*num_heads, num_shards)?;
        }
        Ok(())
    }

    pub(crate) fn is_replicated(&self) -> bool {
        self.is_replicated
    }

    /// The dimension that shards divide or repeat, if the array has any.
    pub(crate) fn first_dim(&self) -> Option<usize> {
        self.shape.first().copied()
    }

    pub(crate) fn is_kv(&self) -> bool {
        self.kind == Kind::Kv
    }

    pub(crate) fn pieces(&self, format: KvFormat, block_size: usize) -> Vec<Piece<'_>> {
        let piece = |name, shape: &[usize], token_axis, head_axis| Piece {
            name,
            dtype: self.dtype,
            shape: shape.to_vec(),
            token_axis,
            head_axis,
        };
        let (name, tokens) = (self.name.as_str(), block_size / self.tokens_per_entry);
        match self.kind {
            Kind::PerBlock => return vec![piece(name, &self.shape, None, 0)],
            Kind::Latent | Kind::PerToken => {
                return vec![piece(name, &[&[tokens], &self.shape[..]].concat(), Some(0), 1)];
            }
            Kind::Kv => {}
        }
        let (heads, k, v) = (self.shape[0], self.shape[1], self.value_dim());
        let x = VECTOR_BYTES / self.dtype.size_in_bytes();
        let nhd = |name, dim| piece(name, &[tokens, heads, dim], Some(0), 1);
        let hnd = |name, dim| piece(name, &[heads, tokens, dim], Some(1), 0);
        match format {
            // `Mla` is the format of latents, and leaves any K and V beside them as they are by default.
            KvFormat::Nhd | KvFormat::Mla => vec![nhd("k", k), nhd("v", v)],
            KvFormat::Hnd => vec![hnd("k", k), hnd("v", v)],
            KvFormat::FusedNhd => vec![piece(name, &[2, tokens, heads, k], Some(1), 2)],
            KvFormat::FusedHnd => vec![piece(name, &[2, heads, tokens, k], Some(2), 1)],
            KvFormat::Split => vec![
                piece("k", &[heads, k / x, tokens, x], Some(2), 0),
                piece("v", &[heads, v, tokens], Some(2), 0),
            ],
            KvFormat::PackedNhd => vec![nhd(name, k + v)],
            KvFormat::PackedHnd => vec![hnd(name, k + v)],
        }
    }

    pub(crate) fn validate(&self, format: KvFormat, is_state: bool) -> Result<(), LayoutError> {
        let Self { dtype, kind, .. } = *self;
        if kind == Kind::Kv {
            check("the number of KV heads", self.shape[0], MAX_DIMENSION)?;
            check("the head size", self.shape[1], MAX_DIMENSION)?;
            check("the size of a value", self.value_dim(), MAX_DIMENSION)?;
            let head_dim = self.shape[1];
            if format == KvFormat::Split
                && !(head_dim * dtype.size_in_bytes()).is_multiple_of(VECTOR_BYTES)
            {
                return Err(LayoutError::UnalignedHead { head_dim, dtype });
            }
        }
        check("the size of an array's entry in bytes", self.entry_bytes(), MAX_ENTRY_BYTES)?;
        check("the number of tokens in an entry", self.tokens_per_entry, kv::MAX_BLOCK_SIZE)?;

        let is_fused = matches!(format, KvFormat::FusedNhd | KvFormat::FusedHnd);
        let reason = if self.value_dim.is_some() && kind != Kind::Kv {
            "has no V to give a width"
        } else if self.value_dim.is_some() && is_fused {
            "has K and V of different widths, which a fused format cannot hold"
        } else if kind == Kind::PerBlock && self.tokens_per_entry != 1 {
            "has one entry a block, not one for some tokens"
        } else if kind != Kind::PerBlock && is_state {
            "has entries for tokens, but a recurrent span keeps none"
        } else {
            return Ok(());
        };
        Err(LayoutError::BadArray { name: self.name.clone(), reason })
    }

    /// All that gives the array's bytes their meaning. Stored keys depend on this spelling.
    pub(crate) fn spell(&self) -> String {
        let Self { name, dtype, tokens_per_entry, .. } = self;
        let kind = match self.kind {
            Kind::Kv => "kv",
            Kind::Latent | Kind::PerToken => "token",
            Kind::PerBlock => "block",
        };
        let shape = Vec::from_iter(self.shape.iter().chain(&self.value_dim).map(usize::to_string));
        let sharding = if self.is_replicated { "whole" } else { "heads" };
        // The name's length keeps any name apart from what follows it.
        format!(
            "{}:{name}/{kind}/{}/{dtype}/{tokens_per_entry}/{sharding}",
            name.len(),
            shape.join("x")
        )
    }
}

/// The heads that each shard has.
pub(crate) fn shard_heads(num_kv_heads: usize, num_shards: usize) -> Result<usize, LayoutError> {
    if !num_kv_heads.is_multiple_of(num_shards) && !num_shards.is_multiple_of(num_kv_heads) {
        return Err(LayoutError::UnevenShards { num_kv_heads, num_shards });
    }
    Ok(num_kv_heads.div_ceil(num_shards))
}
