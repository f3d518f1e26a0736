//! KV events in vLLM's format.

use infermem::events::{self, Algorithm, Batch, BlockHasher, Form};
use pyo3::{prelude::*, types::PyBytes};

use crate::{
    error::{ConfigError, KvError, unknown},
    manager::KvManager,
    prompt::Adapter,
};

/// Turns the changes to a manager's cache into vLLM's KV events, which routers read.
///
/// The manager must have `events=True`. Make one translator for it, before its first request.
/// `algorithm` is "sha256_cbor" or "xxhash_cbor", and `seed` is vLLM's `PYTHONHASHSEED`. Hashes are
/// integers, or with `whole_digests` bytes. `dynamo_keys` marks salts and media as Dynamo's indexer needs.
#[pyclass(module = "infermem")]
pub struct Translator {
    kv: Py<KvManager>,
    translator: events::Translator,
}

#[pymethods]
impl Translator {
    #[new]
    #[pyo3(signature = (kv, *, algorithm = "sha256_cbor", seed = None, whole_digests = false, dynamo_keys = false))]
    fn new(
        kv: Bound<'_, KvManager>,
        algorithm: &str,
        seed: Option<&str>,
        whole_digests: bool,
        dynamo_keys: bool,
    ) -> PyResult<Self> {
        let algorithm = match algorithm {
            "sha256_cbor" => Algorithm::Sha256Cbor,
            "xxhash_cbor" => Algorithm::XxhashCbor,
            _ => return Err(unknown("algorithm", algorithm, "sha256_cbor or xxhash_cbor")),
        };
        let manager = kv.try_borrow()?;
        if !manager.kv().records_events() {
            return Err(ConfigError::new_err("the manager was made without events=True"));
        }
        let translator = events::Translator::new(manager.kv())
            .with_hasher(BlockHasher::new(algorithm, seed.unwrap_or(BlockHasher::DEFAULT_SEED)))
            .with_whole_digests(whole_digests)
            .with_dynamo_keys(dynamo_keys);
        Ok(Self { kv: kv.clone().unbind(), translator })
    }

    /// Gives the path that vLLM hashes with an adapter's name, before the adapter's first block is cached.
    fn set_adapter_path(&mut self, adapter: &Adapter, path: &str) {
        self.translator.set_adapter_path(&adapter.0, path);
    }

    /// The events since the last call as one `KVEventBatch` in msgpack, or None if there are none.
    /// `timestamp` goes into the batch.
    #[pyo3(signature = (timestamp = 0.0))]
    fn drain<'py>(
        &mut self,
        py: Python<'py>,
        timestamp: f64,
    ) -> PyResult<Option<Bound<'py, PyBytes>>> {
        let events = self.translator.translate(self.kv.try_borrow_mut(py)?.kv_mut().drain_events());
        if events.is_empty() {
            return Ok(None);
        }
        let mut batch = Batch::new(events);
        batch.timestamp_s = timestamp;
        let payload =
            batch.encode(Form::Maps).map_err(|error| KvError::new_err(error.to_string()))?;
        Ok(Some(PyBytes::new(py, &payload)))
    }
}
