//! A request's tokens and keys.

use std::num::NonZeroUsize;

use infermem::kv;
use pyo3::{prelude::*, types::PyBytes};

use crate::{
    array::{self, Tokens},
    list::List,
};

/// Bytes, or text that stands for its UTF-8.
#[derive(FromPyObject)]
pub enum Key {
    #[pyo3(annotation = "str")]
    Text(String),
    #[pyo3(annotation = "bytes")]
    Bytes(pyo3::pybacked::PyBackedBytes),
}

impl Key {
    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Text(text) => text.as_bytes(),
            Self::Bytes(bytes) => bytes,
        }
    }
}

/// An adapter, such as a LoRA. `digest` must change whenever its weights do.
#[pyclass(module = "infermem", frozen, from_py_object)]
#[derive(Clone)]
pub struct Adapter(pub kv::Adapter);

#[pymethods]
impl Adapter {
    #[new]
    fn new(name: &str, digest: Key) -> Self {
        Self(kv::Adapter::new(name, digest.as_bytes()))
    }
}

/// The placeholder tokens `start:end`, and a digest of the image or sound that they stand for.
///
/// No hit ends inside a `bidirectional` span. `encoder_tokens` is the length of the encoder's output,
/// for a model with cross attention.
#[pyclass(module = "infermem", frozen, from_py_object)]
#[derive(Clone)]
pub struct Media(pub kv::Media);

#[pymethods]
impl Media {
    #[new]
    #[pyo3(signature = (start, end, digest, *, bidirectional = false, encoder_tokens = 0))]
    fn new(
        start: usize,
        end: usize,
        digest: Key,
        bidirectional: bool,
        encoder_tokens: usize,
    ) -> Self {
        let media = kv::Media::new(start..end, digest.as_bytes()).encoded(encoder_tokens);
        Self(if bidirectional { media.bidirectional() } else { media })
    }

    /// The spans for tokens that are given as the rows of `embeddings`, from `first_token` on. Give
    /// those tokens any fixed id. Prompts then share as many blocks as their embeddings agree in.
    #[staticmethod]
    #[pyo3(signature = (embeddings, block_size, *, first_token = 0))]
    fn embeddings(
        embeddings: &Bound<'_, PyAny>,
        block_size: NonZeroUsize,
        first_token: usize,
    ) -> PyResult<Vec<Self>> {
        let view = array::view(embeddings)?;
        let bytes = view.call_method0("tobytes")?.cast_into::<PyBytes>()?;
        let token_bytes =
            bytes.as_bytes().len().checked_div(view.len()?).and_then(NonZeroUsize::new);
        let spans = token_bytes.map(|token_bytes| {
            kv::Media::embeddings(first_token, bytes.as_bytes(), token_bytes, block_size)
        });
        Ok(spans.into_iter().flatten().map(Self).collect())
    }
}

#[derive(Default)]
struct Keys {
    adapter: Option<Adapter>,
    salt: Option<Key>,
    media: Vec<kv::Media>,
    resumed: bool,
    max_hit_tokens: Option<usize>,
}

/// Token ids, and all else that their K and V depend on. Only an equal prompt gets their blocks.
///
/// `tokens` is a list or an array, which is read each time that the prompt is used. A `salt` keeps
/// tenants apart. `resumed` marks a preempted request, which the statistics then leave out.
/// `max_hit_tokens` limits the hit, as when the prompt's log probabilities are wanted.
#[pyclass(module = "infermem", frozen)]
pub struct Prompt {
    tokens: Py<PyAny>,
    keys: Keys,
}

#[pymethods]
impl Prompt {
    #[new]
    #[pyo3(signature = (
        tokens, *, adapter = None, salt = None, media = None, resumed = false, max_hit_tokens = None
    ))]
    fn new(
        tokens: Py<PyAny>,
        adapter: Option<Adapter>,
        salt: Option<Key>,
        media: Option<List<Media>>,
        resumed: bool,
        max_hit_tokens: Option<usize>,
    ) -> Self {
        let media = media.into_iter().flatten().map(|media| media.0).collect();
        Self { tokens, keys: Keys { adapter, salt, media, resumed, max_hit_tokens } }
    }
}

/// Calls `verb` on what Python gave: a [`Prompt`], or bare tokens.
pub fn with_prompt<T>(
    prompt: &Bound<'_, PyAny>,
    verb: impl FnOnce(kv::Prompt<'_>) -> Result<T, kv::KvError>,
) -> PyResult<T> {
    let no_keys = Keys::default();
    let (tokens, keys) = match prompt.cast::<Prompt>() {
        Ok(keyed) => (keyed.get().tokens.bind(prompt.py()), &keyed.get().keys),
        Err(_) => (prompt, &no_keys),
    };
    let tokens = Tokens::read(tokens)?;
    let prompt = kv::Prompt::new(tokens.ids())
        .media(&keys.media)
        .resumed(keys.resumed)
        .max_hit_tokens(keys.max_hit_tokens.unwrap_or(usize::MAX));
    let prompt = keys.adapter.iter().fold(prompt, |prompt, adapter| prompt.adapter(&adapter.0));
    let prompt = keys.salt.iter().fold(prompt, |prompt, salt| prompt.salt(salt.as_bytes()));
    verb(prompt).map_err(crate::error::refused)
}
