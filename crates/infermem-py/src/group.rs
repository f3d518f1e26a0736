//! The kinds of layer group.

use infermem::kv;
use pyo3::prelude::*;

use crate::list::List;

/// Layers that keep the same part of a sequence, and so share one block table.
#[pyclass(module = "infermem", frozen, eq, hash, from_py_object)]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Group(pub kv::Group);

#[pymethods]
impl Group {
    /// Attention over every earlier token.
    #[staticmethod]
    fn full() -> Self {
        Self(kv::Group::Full)
    }

    /// Attention over the latest `window_tokens`, and over the first `sink_tokens`.
    #[staticmethod]
    #[pyo3(signature = (window_tokens, *, sink_tokens = 0))]
    fn window(window_tokens: usize, sink_tokens: usize) -> Self {
        Self(match sink_tokens {
            0 => kv::Group::Window { window_tokens },
            _ => kv::Group::SinkWindow { window_tokens, sink_tokens },
        })
    }

    /// Attention back to the last multiple of `chunk_tokens`, as in Llama 4.
    #[staticmethod]
    fn chunked(chunk_tokens: usize) -> Self {
        Self(kv::Group::Chunked { chunk_tokens })
    }

    /// A state of fixed size, as in Mamba, with a checkpoint at each multiple of `checkpoint_tokens`.
    #[staticmethod]
    fn recurrent(checkpoint_tokens: usize) -> Self {
        Self(kv::Group::Recurrent { checkpoint_tokens })
    }

    /// Cross attention over an encoder's output, as in Whisper.
    #[staticmethod]
    fn cross() -> Self {
        Self(kv::Group::Cross)
    }

    fn __repr__(&self) -> String {
        format!("Group({:?})", self.0)
    }
}

/// One group of full attention, unless some are given.
pub fn or_full(groups: Option<List<Group>>) -> Vec<kv::Group> {
    groups.map_or(vec![kv::Group::Full], |groups| groups.into_iter().map(|group| group.0).collect())
}
