//! What one layer keeps.

use crate::{Array, Span};

/// What one layer keeps of a sequence, in a model whose layers all have the same heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Layer {
    /// K and V for every token.
    Full,
    /// K and V for the latest tokens.
    Window {
        /// How many tokens a token attends to, itself included.
        window_tokens: usize,
    },
    /// One state, stored as `[block, byte]`. Every block is padded to hold one, so choose a block
    /// size at which a layer's K and V take about as many bytes.
    Recurrent {
        /// The size of the layer's state, all its parts together.
        state_bytes: usize,
    },
    /// Anything else, which only a [`LayerSpec`] can say.
    Other,
}

/// What one layer keeps, in its own sizes: [arrays](Array), each for a [span](Span).
///
/// The arrays of one span share a block table, so they are copied, evicted and offloaded together.
///
/// ```
/// use infermem_dtype::DType::{BF16, F32};
/// use infermem_model::{Array, LayerSpec, Span};
///
/// let kv = Array::kv(2, 128, BF16);
/// let attention_and_state = LayerSpec::new(Span::Full, [kv.clone()])
///     .with(Span::Recurrent, [Array::per_block("state", &[32, 128, 256], F32)]);
/// let decoder = LayerSpec::new(Span::Full, [kv.clone()]).with(Span::Cross, [kv.clone()]);
/// let draft = LayerSpec::new(Span::Full, [kv]).draft();
/// let (reader_of_layer_0, feed_forward) = (LayerSpec::shared(0), LayerSpec::none());
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct LayerSpec {
    /// No two have the same span, and none is empty.
    parts: Vec<(Span, Vec<Array>)>,
    source: Option<usize>,
    is_draft: bool,
}

impl LayerSpec {
    /// A layer that keeps these arrays for this span.
    pub fn new(span: Span, arrays: impl IntoIterator<Item = Array>) -> Self {
        Self::none().with(span, arrays)
    }

    /// A layer that keeps nothing.
    pub fn none() -> Self {
        Self { parts: Vec::new(), source: None, is_draft: false }
    }

    /// A layer that reads the cache of the earlier layer with this index, and is given its tensors.
    pub fn shared(layer: usize) -> Self {
        Self { source: Some(layer), ..Self::none() }
    }

    /// Keeps these arrays too, for this span.
    pub fn with(mut self, span: Span, arrays: impl IntoIterator<Item = Array>) -> Self {
        for array in arrays {
            match self.parts.iter_mut().find(|(known, _)| *known == span) {
                Some((_, known)) => known.push(array),
                None => self.parts.push((span, vec![array])),
            }
        }
        self
    }

    /// Marks a layer of a draft model such as EAGLE or MTP, whose entry for a token depends on the
    /// next token too.
    pub fn draft(self) -> Self {
        Self { is_draft: true, ..self }
    }

    /// Each span, with the arrays that the layer itself keeps for it.
    pub fn spans(&self) -> impl ExactSizeIterator<Item = (Span, &[Array])> {
        self.parts.iter().map(|(span, arrays)| (*span, &arrays[..]))
    }

    /// The layer whose cache this one [reads](Self::shared).
    pub fn source(&self) -> Option<usize> {
        self.source
    }

    /// Whether it is a [draft](Self::draft) layer.
    pub fn is_draft(&self) -> bool {
        self.is_draft
    }

    pub(crate) fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.parts.iter().flat_map(|(_, arrays)| arrays)
    }

    pub(crate) fn arrays_mut(&mut self) -> impl Iterator<Item = &mut Array> {
        self.parts.iter_mut().flat_map(|(_, arrays)| arrays)
    }

    /// The nearest that a [`Layer`] comes to saying it.
    pub(crate) fn summary(&self) -> Layer {
        let ([(span, arrays)], None) = (&self.parts[..], self.source) else { return Layer::Other };
        match *span {
            Span::Full => Layer::Full,
            Span::Window { window_tokens } => Layer::Window { window_tokens },
            Span::Recurrent => Layer::Recurrent {
                state_bytes: arrays.iter().map(Array::entry_bytes).fold(0, usize::saturating_add),
            },
            Span::SinkWindow { .. } | Span::Chunked { .. } | Span::Cross => Layer::Other,
        }
    }
}
