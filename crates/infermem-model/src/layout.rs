//! A model's layers, with the choices that decide how their cache lies in memory.

use std::borrow::Cow;
use std::hash::{Hash, Hasher};

use crate::{
    Array, DType, KvFormat, Layer, LayerSpec, LayoutError, Span,
    array::{MAX_ENTRY_BYTES, shard_heads},
    error::check,
    grouping, kv,
};

/// The most layers, heads or elements in a head.
pub(crate) const MAX_DIMENSION: usize = 1 << 13;
/// The most arrays in all of a model's layers.
const MAX_ARRAYS: usize = 1 << 15;
/// What most kernels need the block size to be a multiple of.
const DEFAULT_BLOCK_SIZE: usize = 16;

/// A model's KV geometry.
///
/// [`from_specs`](Self::from_specs) takes any model, and the [crate page](crate) has an example.
/// [`new`](Self::new) is the short form, for a model whose layers all have the same heads.
///
/// ```
/// use infermem_dtype::DType;
/// use infermem_model::{KvFormat, KvLayout, Layer};
///
/// let llama_8b = KvLayout::new(32, 8, 128, DType::BF16).with_format(KvFormat::Hnd);
/// assert_eq!(llama_8b.bytes_per_token()?, 128 << 10);
/// assert_eq!(llama_8b.num_blocks_in(8 << 30)?, 4095);
///
/// let local = Layer::Window { window_tokens: 128 };
/// let alternating = KvLayout::new(24, 8, 64, DType::BF16).with_layers([local, Layer::Full]);
/// assert_eq!(alternating.bytes_per_token()?, 24 << 10);
/// # Ok::<(), infermem_model::LayoutError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct KvLayout {
    num_layers: usize,
    block_size: usize,
    /// Present if the layout chooses the block size, as a multiple of this.
    block_multiple: Option<usize>,
    num_kv_heads: usize,
    head_dim: usize,
    dtype: DType,
    format: KvFormat,
    pattern: Vec<Layer>,
    /// Absent in the short form. If present, the heads, the dtype and the pattern only sum it up.
    specs: Option<Vec<LayerSpec>>,
    checkpoint_tokens: usize,
    shard_of: ShardOf,
}

/// How many shards the whole model has. Any two of these compare equal, so that layouts are equal
/// whenever their geometry is.
#[derive(Clone, Copy, Debug, Eq)]
struct ShardOf(usize);

impl PartialEq for ShardOf {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Hash for ShardOf {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

impl KvLayout {
    /// Full attention in every layer, in [`KvFormat::Nhd`], with blocks of 16 tokens.
    pub fn new(num_layers: usize, num_kv_heads: usize, head_dim: usize, dtype: DType) -> Self {
        Self {
            num_layers,
            block_size: DEFAULT_BLOCK_SIZE,
            block_multiple: None,
            num_kv_heads,
            head_dim,
            dtype,
            format: KvFormat::Nhd,
            pattern: vec![Layer::Full; num_layers.min(MAX_DIMENSION)],
            specs: None,
            checkpoint_tokens: 2048,
            shard_of: ShardOf(1),
        }
    }

    /// Multi-head latent attention, which keeps one vector of `latent_dim` a token and layer: the
    /// compressed KV and its rotary part.
    pub fn mla(num_layers: usize, latent_dim: usize, dtype: DType) -> Self {
        Self::new(num_layers, 1, latent_dim, dtype).with_format(KvFormat::Mla)
    }

    /// A model whose layers each say what they keep, in [`KvFormat::Nhd`]. The layers are grouped by
    /// their bytes, and the block size is [chosen](Self::with_chosen_block_size) as a multiple of 16.
    pub fn from_specs(layers: impl IntoIterator<Item = LayerSpec>) -> Self {
        let specs = layers.into_iter().take(MAX_DIMENSION + 1).collect();
        Self::new(0, 1, 1, DType::U8).with_specs(specs).with_chosen_block_size(DEFAULT_BLOCK_SIZE)
    }

    fn with_specs(self, specs: Vec<LayerSpec>) -> Self {
        let mut arrays = specs.iter().flat_map(LayerSpec::arrays);
        let first = arrays.find_map(|array| Some((array.heads()?, array.dtype())));
        drop(arrays);
        let ((num_kv_heads, head_dim), dtype) = first.unwrap_or(((1, 1), self.dtype));
        let (num_layers, pattern) = (specs.len(), specs.iter().map(LayerSpec::summary).collect());
        Self { num_layers, num_kv_heads, head_dim, dtype, pattern, specs: Some(specs), ..self }
    }

    /// Sets the tokens in a block. The cache takes any number, but attention kernels often do not.
    pub fn with_block_size(self, block_size: usize) -> Self {
        Self { block_size, block_multiple: None, ..self }
    }

    /// Lets the layout choose the block size: a multiple of `multiple`, which the kernels dictate,
    /// at which a sequence of 32,768 tokens wastes little memory and needs few block tables.
    ///
    /// The choice follows later changes to the layout, but a [shard](Self::shard) keeps the whole
    /// model's.
    pub fn with_chosen_block_size(self, multiple: usize) -> Self {
        Self { block_multiple: Some(multiple), ..self }.choose()
    }

    fn choose(mut self) -> Self {
        let Some(multiple) = self.block_multiple else { return self };
        self.block_size = multiple;
        if check("the block size", multiple, kv::MAX_BLOCK_SIZE).is_ok()
            && self.validate_layers().is_ok()
        {
            self.block_size = grouping::choose_block_size(&self, multiple);
        }
        self
    }

    /// Sets the order of dimensions.
    pub fn with_format(self, format: KvFormat) -> Self {
        Self { format, ..self }.choose()
    }

    /// Sets the element type of K and V, and of [latents](Array::latent).
    pub fn with_dtype(mut self, dtype: DType) -> Self {
        let arrays = self.specs.iter_mut().flatten().flat_map(LayerSpec::arrays_mut);
        arrays.for_each(|array| array.set_kv_dtype(dtype));
        Self { dtype, ..self }.choose()
    }

    /// Sets what each layer keeps, in place of any specs. A list shorter than the model repeats.
    pub fn with_layers(self, pattern: impl IntoIterator<Item = Layer>) -> Self {
        let pattern: Vec<_> = pattern.into_iter().take(MAX_DIMENSION + 1).collect();
        // Spelled out in full, so that equal models have equal layouts.
        let len = self.num_layers.min(MAX_DIMENSION).max(pattern.len());
        let pattern = pattern.into_iter().cycle().take(len).collect();
        Self { pattern, specs: None, ..self }.choose()
    }

    /// Sets how often recurrent layers take a checkpoint, rounded up to whole blocks. The default
    /// is 2,048.
    pub fn with_checkpoint_tokens(self, checkpoint_tokens: usize) -> Self {
        Self { checkpoint_tokens, ..self }
    }

    /// The kind of each layer. [`specs`](Self::specs) says all that it keeps.
    pub fn layers(&self) -> &[Layer] {
        &self.pattern
    }

    /// What each layer keeps.
    pub fn specs(&self) -> Cow<'_, [LayerSpec]> {
        if let Some(specs) = &self.specs {
            return specs.into();
        }
        let Self { num_kv_heads, head_dim, dtype, .. } = *self;
        let attention = match self.format {
            KvFormat::Mla => Array::latent("latent", num_kv_heads.saturating_mul(head_dim), dtype),
            _ => Array::kv(num_kv_heads, head_dim, dtype),
        };
        let spec = |layer: &Layer| match *layer {
            Layer::Full => LayerSpec::new(Span::Full, [attention.clone()]),
            Layer::Window { window_tokens } => {
                LayerSpec::new(Span::Window { window_tokens }, [attention.clone()])
            }
            Layer::Recurrent { state_bytes } => LayerSpec::new(
                Span::Recurrent,
                [Array::per_block("state", &[state_bytes], DType::U8)],
            ),
            Layer::Other => LayerSpec::none(),
        };
        self.pattern.iter().map(spec).collect()
    }

    /// How many later tokens an entry may depend on, for the manager's
    /// [`draft_depth`](kv::KvManagerBuilder::draft_depth): one for each [draft](LayerSpec::draft) layer.
    pub fn draft_depth(&self) -> usize {
        self.specs.iter().flatten().filter(|spec| spec.is_draft()).count()
    }

    /// KV heads in the first layer that has any; 1 under MLA.
    pub fn num_kv_heads(&self) -> usize {
        self.num_kv_heads
    }

    /// Elements in a head of that layer's K, or in its latent.
    pub fn head_dim(&self) -> usize {
        self.head_dim
    }

    /// Tokens in a block.
    pub fn block_size(&self) -> usize {
        self.block_size
    }

    /// The order of dimensions.
    pub fn format(&self) -> KvFormat {
        self.format
    }

    /// The element type of K and V, in the first layer that has any.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// What one of `num_shards` tensor-parallel devices holds. Heads and recurrent states are
    /// divided; with more shards than heads, as always under MLA, heads are repeated.
    pub fn shard(&self, num_shards: usize) -> Result<Self, LayoutError> {
        self.validate()?;
        check("the number of shards", num_shards, MAX_DIMENSION)?;
        let shard_of = ShardOf(self.shard_of().saturating_mul(num_shards));
        let mut shard = Self { shard_of, ..self.clone() };
        if num_shards > 1 {
            shard.block_multiple = None;
        }
        if let Some(mut specs) = shard.specs.take() {
            let mut arrays = specs.iter_mut().flat_map(LayerSpec::arrays_mut);
            arrays.try_for_each(|array| array.shard(num_shards))?;
            drop(arrays);
            return Ok(shard.with_specs(specs));
        }
        shard.num_kv_heads = shard_heads(self.num_kv_heads, num_shards)?;
        for layer in &mut shard.pattern {
            if let Layer::Recurrent { state_bytes } = layer {
                *state_bytes = state_bytes.div_ceil(num_shards);
            }
        }
        Ok(shard)
    }

    /// The number of shards of which this layout is one: 1 for a whole model, and `n` times as many
    /// after [`shard(n)`](Self::shard). Neither `==` nor [`describe`](Self::describe) looks at it.
    pub fn shard_of(&self) -> usize {
        self.shard_of.0
    }

    /// What each further token of a long sequence costs: its K and V in the full-attention layers.
    /// That is 0 for a model with none.
    pub fn bytes_per_token(&self) -> Result<usize, LayoutError> {
        Ok(self.footprint(1, 0)?.full_bytes_per_token)
    }

    /// What one block of the pool costs. In a hybrid model a block serves one layer group.
    pub fn bytes_per_block(&self) -> Result<usize, LayoutError> {
        Ok(self.placement()?.bytes_per_block())
    }

    /// How many usable blocks fit in `budget_bytes`, beside the null block.
    pub fn num_blocks_in(&self, budget_bytes: usize) -> Result<usize, LayoutError> {
        Ok((budget_bytes / self.bytes_per_block()?).saturating_sub(1))
    }

    /// The buffers that hold the cache, as the bytes that one block takes in each, for an engine
    /// that allocates its own.
    ///
    /// With one kind of layer, these are the tensors of each layer in turn. In a hybrid model the
    /// layer groups share them, as the [`placement`](Self::placement) says.
    pub fn buffer_block_bytes(&self) -> Result<Vec<usize>, LayoutError> {
        Ok(self.placement()?.buffer_block_bytes().to_vec())
    }

    pub(crate) fn is_short_form(&self) -> bool {
        self.specs.is_none()
    }

    pub(crate) fn checkpoint_tokens(&self) -> usize {
        self.checkpoint_tokens.next_multiple_of(self.block_size)
    }

    /// The limits also keep every size here within a `u64`.
    pub(crate) fn validate(&self) -> Result<(), LayoutError> {
        self.validate_layers()?;
        let block_size = self.block_size;
        check("the block size", block_size, kv::MAX_BLOCK_SIZE)?;
        check("the checkpoint interval", self.checkpoint_tokens, kv::MAX_SEQUENCE_TOKENS)?;
        let arrays = self.specs.iter().flatten().flat_map(LayerSpec::arrays);
        match arrays.map(Array::tokens_per_entry).find(|&tokens| !block_size.is_multiple_of(tokens))
        {
            Some(multiple) => Err(LayoutError::UnevenBlock { block_size, multiple }),
            None => Ok(()),
        }
    }

    fn validate_layers(&self) -> Result<(), LayoutError> {
        check("the number of layers", self.num_layers, MAX_DIMENSION)?;
        if self.is_short_form() {
            self.validate_short_form()?;
        }
        let (specs, mut spans) = (self.specs(), Vec::new());
        let num_arrays = specs.iter().flat_map(LayerSpec::arrays).count();
        check("the number of cached arrays", num_arrays, MAX_ARRAYS)?;
        for (layer, spec) in specs.iter().enumerate() {
            // A source has arrays of its own and no others, so sharing never forms a chain.
            let is_source =
                |source: &LayerSpec| source.spans().len() > 0 && source.source().is_none();
            if spec
                .source()
                .is_some_and(|source| !specs[..layer].get(source).is_some_and(is_source))
            {
                let reason = "must share with an earlier layer that has a cache and shares none";
                return Err(LayoutError::BadLayer { layer, reason });
            }
            for (span, arrays) in spec.spans() {
                span.validate()?;
                let is_state = span == Span::Recurrent;
                arrays.iter().try_for_each(|array| array.validate(self.format, is_state))?;
                // The short form leaves it to the manager to refuse too many groups.
                if !self.is_short_form() && !spans.contains(&span) {
                    spans.push(span);
                    check("the number of different spans", spans.len(), kv::MAX_GROUPS)?;
                }
            }
        }
        Ok(())
    }

    fn validate_short_form(&self) -> Result<(), LayoutError> {
        check("the length of the layer pattern", self.pattern.len(), self.num_layers)?;
        check("the number of KV heads", self.num_kv_heads, MAX_DIMENSION)?;
        check("the head size", self.head_dim, MAX_DIMENSION)?;
        self.pattern.iter().enumerate().try_for_each(|(layer, kind)| match *kind {
            Layer::Full | Layer::Window { .. } => Ok(()),
            Layer::Recurrent { state_bytes } => {
                check("the state's size", state_bytes, MAX_ENTRY_BYTES)
            }
            Layer::Other => {
                Err(LayoutError::BadLayer { layer, reason: "is `Other`: give it as a `LayerSpec`" })
            }
        })
    }
}
