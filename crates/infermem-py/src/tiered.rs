//! The manager that plans transfers. Plans and reports cross between processes as bytes.

use std::task::Poll;

use infermem::{
    tier::{self, Report, TransferError},
    wire::{Bytes, Decoder, Encoder},
};
use pyo3::{prelude::*, pybacked::PyBackedBytes, types::PyBytes};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    error::{TierError, bad_config, refused, seconds, tier_failed},
    list::List,
    manager::{KvManager, Manager, Sequence, with_policy},
    prompt::Key,
    stats::TierStats,
    tier_config::TierConfig,
};

pub fn encode<'py>(py: Python<'py>, value: &impl Serialize) -> PyResult<Bound<'py, PyBytes>> {
    // Only tensors get frames of their own, and these values have none.
    Ok(PyBytes::new(py, &Encoder::new().encode(value).map_err(tier_failed)?[0]))
}

pub fn decode<T: DeserializeOwned>(name: &str, bytes: &[u8]) -> PyResult<T> {
    let decoded = Decoder::new().decode(&[Bytes::copy_from_slice(bytes)]);
    decoded.map_err(|cause| TierError::new_err(format!("these bytes are not a {name}: {cause}")))
}

/// A `KvManager` with tiers. It plans every transfer, and a `Worker` for each rank moves the bytes.
///
/// With each step, give it the last step's reports, `advance`, admit and reserve, and send
/// `take_transfers()` to every worker. A sequence can reserve once `poll_load` has given a number.
#[pyclass(module = "infermem", extends = KvManager)]
pub struct TieredManager;

type This<'py> = PyRefMut<'py, TieredManager>;

fn tiered<'a>(this: &'a mut This<'_>) -> &'a mut tier::TieredManager {
    match &mut this.as_super().0 {
        Manager::Tiered(kv) => kv,
        Manager::Plain(_) => unreachable!("`TieredManager::new` makes only the other kind"),
    }
}

#[pymethods]
impl TieredManager {
    #[new]
    #[pyo3(signature = (num_blocks, config, *, policy = "adaptive", append_only = false, events = false))]
    fn new(
        num_blocks: usize,
        config: &TierConfig,
        policy: &str,
        append_only: bool,
        events: bool,
    ) -> PyResult<PyClassInitializer<Self>> {
        let builder = with_policy(config.config.manager(num_blocks).map_err(bad_config)?, policy)?;
        let kv = builder.append_only(append_only).events(events).build().map_err(bad_config)?;
        let kv = tier::TieredManager::new(kv, &config.config).map_err(bad_config)?;
        Ok(PyClassInitializer::from(KvManager(Manager::Tiered(Box::new(kv)))).add_subclass(Self))
    }

    /// How many of an admitted sequence's tokens are in place, or None while it waits for the tiers.
    /// A load takes its blocks here, so this may raise `OutOfBlocks`.
    fn poll_load(mut this: This<'_>, sequence: &Sequence) -> PyResult<Option<usize>> {
        Ok(match tiered(&mut this).poll_load(sequence.get()?).map_err(refused)? {
            Poll::Ready(num_tokens) => Some(num_tokens),
            Poll::Pending => None,
        })
    }

    /// Lets a sequence go on at once with the tokens that it has, and tells how many those are.
    fn cancel_load(mut this: This<'_>, sequence: &Sequence) -> PyResult<usize> {
        tiered(&mut this).cancel_load(sequence.get()?).map_err(refused)
    }

    /// The plan for this step. Every worker must start every plan, in order. It holds prompts' tokens.
    fn take_transfers(mut this: This<'_>) -> PyResult<Bound<'_, PyBytes>> {
        encode(this.py(), &tiered(&mut this).take_transfers())
    }

    /// Takes in what `Worker.poll` gave. A transfer ends once every rank has reported it.
    fn finish_transfers(mut this: This<'_>, reports: List<PyBackedBytes>) -> PyResult<()> {
        let reports = reports.0.iter().map(|report| decode::<Report>("report", report));
        let reports = reports.collect::<PyResult<Vec<_>>>()?;
        tiered(&mut this).finish_transfers(reports).map_err(tier_failed)
    }

    /// Whether blocks are on their way. While so, go on exchanging plans and reports with nothing to run.
    #[getter]
    fn is_transferring(mut this: This<'_>) -> bool {
        tiered(&mut this).is_transferring()
    }

    /// How many transfers hold blocks. While there are any, `OutOfBlocks` may pass by itself.
    #[getter]
    fn num_transfers(mut this: This<'_>) -> usize {
        tiered(&mut this).num_transfers()
    }

    /// Starts giving each store all that the device has cached, and making that durable. Go on
    /// exchanging plans and reports while it `is_flushing`.
    fn start_flush(mut this: This<'_>) {
        tiered(&mut this).start_flush();
    }

    /// Whether some tier has yet to be flushed.
    #[getter]
    fn is_flushing(mut this: This<'_>) -> bool {
        tiered(&mut this).is_flushing()
    }

    /// Ends a flush. It raises `TierError` if a tier has failed, or is not done after the seconds `waited`.
    #[pyo3(signature = (waited = 0.0))]
    fn finish_flush(mut this: This<'_>, waited: f64) -> PyResult<()> {
        tiered(&mut this).finish_flush(seconds("waited", waited)?).map_err(tier_failed)
    }

    /// Forgets what is on the device, and goes on with the weights of another fingerprint. The tiers keep
    /// what they have under each. It raises `Busy` as `reset` does.
    fn reset_to(mut this: This<'_>, fingerprint: Key) -> PyResult<()> {
        tiered(&mut this).reset_to(fingerprint.as_bytes()).map_err(|error| match error {
            TransferError::Manager(error) => refused(error),
            error => bad_config(error),
        })
    }

    /// Carries on with a new worker for `rank`, once the old one's process has ended. All that was in
    /// memory is lost: release every sequence.
    fn replace_worker(mut this: This<'_>, rank: usize) -> PyResult<()> {
        tiered(&mut this).replace_worker(rank).map_err(bad_config)
    }

    /// What each tier has done: host memory first if there is any, then the disk, then Redis.
    fn tier_stats(mut this: This<'_>) -> Vec<TierStats> {
        tiered(&mut this).tier_stats().into_iter().map(TierStats::from).collect()
    }
}
