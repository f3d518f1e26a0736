//! The KV manager and its handles.

use infermem::{
    kv::{self, BlockId, KvManagerBuilder, Lru, Retention, Slots},
    tier,
};
use pyo3::{prelude::*, types::PyList};

use crate::{
    array::Tokens,
    error::{KvError, bad_config, refused, seconds, unknown},
    group::{self, Group},
    list::List,
    metadata::{self, Metadata, Step},
    prompt::{Media, with_prompt},
    stats::{BlockCounts, Stats},
};

/// A request's hold on its blocks. If it is dropped unreleased, the next `advance` releases it.
#[pyclass(module = "infermem")]
pub struct Sequence(Option<kv::Sequence>);

impl Sequence {
    pub fn get(&self) -> PyResult<&kv::Sequence> {
        self.0.as_ref().ok_or_else(released)
    }
}

fn released() -> PyErr {
    KvError::new_err("the handle has been released")
}

/// A cached prefix that cannot be evicted until it is unpinned or dropped.
#[pyclass(module = "infermem")]
pub struct PinnedPrefix(Option<kv::PinnedPrefix>);

#[pymethods]
impl PinnedPrefix {
    /// How many tokens were cached when it was pinned.
    #[getter]
    fn num_tokens(&self) -> PyResult<usize> {
        Ok(self.0.as_ref().ok_or_else(released)?.num_tokens())
    }
}

/// Gives a handle to a verb that ends it. Another manager's handle is left as it was.
fn end<T: std::fmt::Debug>(
    handle: &mut Option<T>,
    verb: impl FnOnce(T) -> Result<(), kv::Foreign<T>>,
) -> PyResult<()> {
    verb(handle.take().ok_or_else(released)?).map_err(|kv::Foreign(foreign)| {
        *handle = Some(foreign);
        refused(kv::KvError::ForeignHandle)
    })
}

/// Decides which block holds which tokens, and reuses the blocks of any prefix seen before.
///
/// It touches no memory. Block ids run from 1 to `num_blocks`, and 0 pads tables, so the tensors need
/// room for `num_blocks + 1`. A call that raises changes nothing.
///
/// `groups` are the model's layer groups, by default one of full attention. `policy` is "adaptive" or
/// "lru". With `append_only`, no entry of a running sequence's tables ever changes. `draft_depth` is
/// how many later tokens the K and V of draft layers depend on: 1 for EAGLE. `events` records what a
/// `Translator` needs.
#[pyclass(module = "infermem", subclass)]
pub struct KvManager(pub Manager);

pub enum Manager {
    Plain(Box<kv::KvManager>),
    Tiered(Box<tier::TieredManager>),
}

/// Calls a verb that the tiered manager has a version of its own of.
macro_rules! either {
    ($manager:expr, $kv:ident => $call:expr) => {
        match &mut $manager.0 {
            Manager::Plain($kv) => $call,
            Manager::Tiered($kv) => $call,
        }
    };
}

impl KvManager {
    pub fn kv(&self) -> &kv::KvManager {
        match &self.0 {
            Manager::Plain(kv) => kv,
            Manager::Tiered(kv) => kv,
        }
    }

    pub fn kv_mut(&mut self) -> &mut kv::KvManager {
        either!(self, kv => kv)
    }
}

pub fn with_policy(builder: KvManagerBuilder, policy: &str) -> PyResult<KvManagerBuilder> {
    match policy {
        "adaptive" => Ok(builder),
        "lru" => Ok(builder.policy(Lru)),
        _ => Err(unknown("policy", policy, "adaptive or lru")),
    }
}

#[pymethods]
impl KvManager {
    #[new]
    #[pyo3(signature = (
        num_blocks, block_size, *, groups = None, draft_depth = 0, policy = "adaptive",
        append_only = false, events = false, prefix_cache = true
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        num_blocks: usize,
        block_size: usize,
        groups: Option<List<Group>>,
        draft_depth: usize,
        policy: &str,
        append_only: bool,
        events: bool,
        prefix_cache: bool,
    ) -> PyResult<Self> {
        let builder = with_policy(kv::KvManager::builder(num_blocks, block_size), policy)?
            .groups(group::or_full(groups))
            .draft_depth(draft_depth)
            .append_only(append_only)
            .events(events)
            .prefix_cache(prefix_cache);
        Ok(Self(Manager::Plain(Box::new(builder.build().map_err(bad_config)?))))
    }

    /// Blocks in the pool, not counting block 0.
    #[getter]
    fn num_blocks(&self) -> usize {
        self.kv().num_blocks()
    }

    /// Tokens in a block.
    #[getter]
    fn block_size(&self) -> usize {
        self.kv().block_size()
    }

    /// The layer groups.
    #[getter]
    fn groups(&self) -> Vec<Group> {
        self.kv().groups().iter().copied().map(Group).collect()
    }

    /// Blocks that a reservation could take: the free and the idle.
    #[getter]
    fn num_available_blocks(&self) -> usize {
        self.kv().num_available_blocks()
    }

    /// Sequences that have not been released.
    #[getter]
    fn num_sequences(&self) -> usize {
        self.kv().num_sequences()
    }

    /// Sets the clock to `now`, in seconds since any fixed moment. Call it once a step.
    fn advance(&mut self, now: f64) -> PyResult<()> {
        let now = seconds("now", now)?;
        either!(self, kv => kv.advance(now));
        Ok(())
    }

    /// Starts a sequence, which holds the longest cached prefix of a `Prompt`, a list or an array.
    /// `num_committed` tells how long that is.
    fn admit(&mut self, prompt: &Bound<'_, PyAny>) -> PyResult<Sequence> {
        with_prompt(prompt, |prompt| either!(self, kv => kv.admit(prompt)))
            .map(|it| Sequence(Some(it)))
    }

    /// How many tokens `admit` would find cached. It changes nothing.
    fn probe(&self, prompt: &Bound<'_, PyAny>) -> PyResult<usize> {
        with_prompt(prompt, |prompt| self.kv().probe(prompt))
    }

    /// Repeats the lookup for a sequence that has reserved nothing yet, and tells how many tokens are
    /// now cached.
    fn refresh(&mut self, sequence: &Sequence, prompt: &Bound<'_, PyAny>) -> PyResult<usize> {
        let sequence = sequence.get()?;
        with_prompt(prompt, |prompt| self.kv_mut().refresh(sequence, prompt))
    }

    /// Gives a running sequence the keys of more media, before their tokens are committed.
    fn add_media(&mut self, sequence: &Sequence, media: List<Media>) -> PyResult<()> {
        let media = Vec::from_iter(media.into_iter().map(|media| media.0));
        self.kv_mut().add_media(sequence.get()?, &media).map_err(refused)
    }

    /// Adds slots to the sequence's next step, evicting idle blocks if need be. It gets all or none.
    ///
    /// `drafts` are further slots, for tokens that may be rolled back. `lookahead` takes blocks for
    /// that many tokens after the step.
    #[pyo3(signature = (sequence, num_slots, *, drafts = 0, lookahead = 0))]
    fn reserve(
        &mut self,
        sequence: &Sequence,
        num_slots: usize,
        drafts: usize,
        lookahead: usize,
    ) -> PyResult<()> {
        let (sequence, slots) = (sequence.get()?, Slots::new(num_slots));
        either!(self, kv => match (drafts, lookahead) {
            (0, 0) => kv.reserve(sequence, num_slots),
            _ => kv.reserve_with(sequence, slots.drafts(drafts).lookahead(lookahead)),
        })
        .map_err(refused)
    }

    /// The fewest available blocks with which `reserve` would succeed. It changes nothing.
    #[pyo3(signature = (sequence, num_slots, *, drafts = 0, lookahead = 0))]
    fn num_needed_blocks(
        &self,
        sequence: &Sequence,
        num_slots: usize,
        drafts: usize,
        lookahead: usize,
    ) -> PyResult<usize> {
        let slots = Slots::new(num_slots).drafts(drafts).lookahead(lookahead);
        self.kv().num_needed_blocks(sequence.get()?, slots).map_err(refused)
    }

    /// Fills the `Metadata` of each layer group for one step: the slots that each sequence of `batch`
    /// has reserved since it was last prepared.
    #[pyo3(signature = (batch, *metadata))]
    fn prepare(
        &mut self,
        batch: List<PyRef<'_, Sequence>>,
        metadata: Vec<PyRef<'_, Metadata>>,
    ) -> PyResult<Step> {
        let batch = batch.0.iter().map(|sequence| sequence.get()).collect::<PyResult<Vec<_>>>()?;
        metadata::prepare(self.kv_mut(), &batch, &metadata)
    }

    /// For an engine that builds its own metadata in place of calling `prepare`: the pairs of a source
    /// block and a destination to copy before the step. Call it for every step.
    fn take_copies(&mut self) -> Vec<(usize, usize)> {
        metadata::pairs(self.kv_mut().take_copies())
    }

    /// The sequence's blocks in one layer group, from the entry `start` on.
    #[pyo3(signature = (sequence, group = 0, start = 0))]
    fn block_table<'py>(
        &self,
        py: Python<'py>,
        sequence: &Sequence,
        group: usize,
        start: usize,
    ) -> PyResult<Bound<'py, PyList>> {
        let table = self.kv().block_table(sequence.get()?, group).map_err(refused)?;
        PyList::new(py, table.iter().skip(start).map(|block| block.index()))
    }

    /// Lets other requests reuse `tokens` before their step has run. They must still be committed.
    fn publish(&mut self, sequence: &Sequence, tokens: &Bound<'_, PyAny>) -> PyResult<()> {
        self.kv_mut().publish(sequence.get()?, Tokens::read(tokens)?.ids()).map_err(refused)
    }

    /// Records that the K and V of `tokens` are in the sequence's next reserved slots. Other requests
    /// can now reuse them.
    fn commit(&mut self, sequence: &Sequence, tokens: &Bound<'_, PyAny>) -> PyResult<()> {
        self.kv_mut().commit(sequence.get()?, Tokens::read(tokens)?.ids()).map_err(refused)
    }

    /// Gives back the slots that were reserved but not committed, such as rejected drafts.
    fn rollback(&mut self, sequence: &Sequence) -> PyResult<()> {
        self.kv_mut().rollback(sequence.get()?).map_err(refused)
    }

    /// Shortens a sequence to `num_tokens`.
    fn truncate(&mut self, sequence: &Sequence, num_tokens: usize) -> PyResult<()> {
        self.kv_mut().truncate(sequence.get()?, num_tokens).map_err(refused)
    }

    /// Starts a sequence that shares every block of this one, until either writes to the last.
    fn fork(&mut self, sequence: &Sequence) -> PyResult<Sequence> {
        let sequence = sequence.get()?;
        Ok(Sequence(Some(either!(self, kv => kv.fork(sequence)).map_err(refused)?)))
    }

    /// Ends, aborts or preempts a sequence. Its whole committed blocks stay cached.
    ///
    /// Blocks of a lower `priority` are evicted first. They are dropped after `time_to_live` seconds,
    /// and with `will_not_return` they are evicted before all else.
    #[pyo3(signature = (sequence, *, priority = 0, time_to_live = None, will_not_return = false))]
    fn release(
        &mut self,
        sequence: &mut Sequence,
        priority: i8,
        time_to_live: Option<f64>,
        will_not_return: bool,
    ) -> PyResult<()> {
        let mut retention = Retention::new().priority(priority);
        if let Some(time_to_live) = time_to_live {
            retention = retention.time_to_live(seconds("time_to_live", time_to_live)?);
        }
        if will_not_return {
            retention = retention.will_not_return();
        }
        end(&mut sequence.0, |sequence| either!(self, kv => kv.release_with(sequence, retention)))
    }

    /// How many of the sequence's tokens have their K and V in place. After `admit`, that is its hit.
    fn num_committed(&self, sequence: &Sequence) -> PyResult<usize> {
        self.kv().num_committed(sequence.get()?).map_err(refused)
    }

    /// The sequence's committed tokens, plus the slots reserved after them.
    fn num_reserved(&self, sequence: &Sequence) -> PyResult<usize> {
        self.kv().num_reserved(sequence.get()?).map_err(refused)
    }

    /// With recurrent groups, the next length at which a step should end for a checkpoint to be taken.
    fn next_checkpoint(&self, sequence: &Sequence) -> PyResult<Option<usize>> {
        self.kv().next_checkpoint(sequence.get()?).map_err(refused)
    }

    /// With cross attention, whether the sequence's next step must run the encoder.
    fn needs_encoder(&self, sequence: &Sequence) -> PyResult<bool> {
        self.kv().needs_encoder(sequence.get()?).map_err(refused)
    }

    /// How many leading tokens all of `batch` have in the same blocks, for cascade attention.
    #[pyo3(signature = (batch, group = 0))]
    fn common_prefix_tokens(
        &self,
        batch: List<PyRef<'_, Sequence>>,
        group: usize,
    ) -> PyResult<usize> {
        let batch = batch.0.iter().map(|sequence| sequence.get()).collect::<PyResult<Vec<_>>>()?;
        self.kv().common_prefix_tokens(batch, group).map_err(refused)
    }

    /// Keeps whatever is now cached of `prompt` from being evicted.
    fn pin(&mut self, prompt: &Bound<'_, PyAny>) -> PyResult<PinnedPrefix> {
        with_prompt(prompt, |prompt| self.kv_mut().pin(prompt)).map(|it| PinnedPrefix(Some(it)))
    }

    /// Lets a pinned prefix be evicted again.
    fn unpin(&mut self, pinned: &mut PinnedPrefix) -> PyResult<()> {
        end(&mut pinned.0, |pinned| self.kv_mut().unpin(pinned))
    }

    /// Takes `blocks` out of the cache with all that follows them, or every block if none are named.
    /// A sequence that has used one raises `Invalidated` until it is truncated or released.
    #[pyo3(signature = (blocks = None))]
    fn invalidate(&mut self, blocks: Option<List<u32>>) {
        match blocks {
            Some(blocks) => {
                self.kv_mut().invalidate(&Vec::from_iter(blocks.into_iter().map(BlockId::new)))
            }
            None => self.kv_mut().invalidate_all(),
        }
    }

    /// Evicts idle blocks until about `max_blocks` more are free, and tells how many it freed.
    fn evict_idle(&mut self, max_blocks: usize) -> usize {
        self.kv_mut().evict_idle(max_blocks)
    }

    /// Forgets everything cached, as is needed when the weights change. It raises `Busy` while there is
    /// a sequence, a pin or a transfer.
    ///
    /// Host memory and a disk are emptied too, and no block is shared with another process again.
    fn reset(&mut self) -> PyResult<()> {
        either!(self, kv => kv.reset()).map_err(refused)
    }

    /// How many blocks are free, idle and held.
    fn block_counts(&self) -> BlockCounts {
        self.kv().block_counts().into()
    }

    /// Hits, and the reasons for misses.
    fn stats(&self) -> Stats {
        self.kv().stats().into()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.kv())
    }
}
