//! Sequences that wait for blocks.
//!
//! ```text
//!   admit ──▶ Lookup ── poll_load ──▶ Copying ── every rank has reported ──▶ Ready
//!               │      takes blocks                                           ▲
//!               └───── nothing to load, or the tiers are late ────────────────┘
//! ```
//!
//! Requests often share a prefix. If one load is already fetching a request's first missing block,
//! that request becomes a *follower*: it waits for that load, and then finds the blocks on the
//! device.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use infermem_kv::transfer::{Load, Wanted};
use infermem_kv::{KvError, Prompt, Sequence, SequenceId};

use super::{TieredManager, TransferKind, log_if_foreign};
use crate::plan::{Outcome, PinnedCopy, Purpose, StoreCopy, StoredPrompt, Task, TransferId};

/// A store is not asked while this many abandoned lookups are still in its queue. Wanted lookups
/// need no limit, since there is at most one for each admitted sequence.
const MAX_ABANDONED_LOOKUPS: usize = 1023;
/// A [`Refusal`] stands for one poll for each of this many blocks.
const BLOCKS_PER_POLL: usize = 16;

#[derive(Default)]
pub(super) struct Loads {
    /// The sequences that the engine has yet to be told are ready.
    waiting: HashMap<SequenceId, Stage>,
    /// The loads that others can wait for, by their [first block](infermem_kv::KvManager::first_missing).
    by_first_block: HashMap<u64, TransferId>,
    /// How many lookups sequences wait for, and for each store how many have been abandoned.
    num_open: usize,
    num_abandoned: Vec<usize>,
    /// The manager's count of dropped sequences, when they were last removed from `waiting`.
    num_dropped: u64,
    /// The first transfer that was planned since the last `advance`.
    first_unseen: TransferId,
}

enum Stage {
    /// The tiers are being searched. Device blocks are taken only at a later `poll_load`.
    Lookup(Box<Lookup>),
    Copying(TransferId),
    Ready,
}

struct Lookup {
    /// Absent if no tier can add to the hit.
    wanted: Option<Wanted>,
    /// By store.
    answers: Vec<Answer>,
    /// The clock when the stores were asked, which may have been set long before.
    asked: Duration,
    /// The first poll's time that was later than `asked`. The timeout counts from here.
    open_since: Option<Duration>,
    /// The load that is fetching its first blocks for another sequence.
    behind: Option<TransferId>,
    refusal: Option<Refusal>,
}

/// The pool has refused a load its blocks. Until the pool has that many, or gains the load's first
/// block, the next polls get the same answer. So a poll costs the same however long the prompt is.
struct Refusal {
    error: KvError,
    first_block: u64,
    /// Polls until the load is sized again. Host memory may lose blocks meanwhile, which makes the
    /// load smaller.
    polls_left: usize,
}

enum Answer {
    Open(TransferId),
    /// Whether the store has each block. It lacks those past the end.
    Found(Vec<bool>),
}

pub(super) struct Loading {
    load: Load,
    sequence: SequenceId,
    /// The store that each block comes from, unless it comes from elsewhere. It may be empty.
    stores: Vec<Option<u8>>,
    /// The stores that it reads.
    read_stores: Vec<usize>,
    /// The load's key in `by_first_block` while other sequences may wait for it, and the sequences
    /// that do.
    first_block: Option<u64>,
    followers: Vec<SequenceId>,
    /// How long stores have been read for it.
    read_time: Duration,
}

impl Loading {
    fn new(load: Load, sequence: SequenceId) -> Self {
        let (stores, read_stores, followers) = Default::default();
        Self {
            load,
            sequence,
            stores,
            read_stores,
            first_block: None,
            followers,
            read_time: Duration::ZERO,
        }
    }
}

impl Loads {
    pub(super) fn new(num_stores: usize) -> Self {
        Self { num_abandoned: vec![0; num_stores], ..Self::default() }
    }

    pub(super) fn has_open_lookups(&self) -> bool {
        self.num_open > 0
    }
}

impl TieredManager {
    /// Starts a sequence, which holds its cached prefix, and starts to look for more in the tiers.
    /// [`poll_load`](Self::poll_load) comes next. See [`KvManager::admit`](infermem_kv::KvManager::admit).
    pub fn admit(&mut self, prompt: Prompt<'_>) -> Result<Sequence, KvError> {
        let sequence = self.kv.admit(prompt)?;
        if self.sizes.host_blocks == 0 && self.config.stores.is_empty()
            || self.workers.is_unresponsive
        {
            return Ok(sequence);
        }
        let missed_tokens = prompt.tokens().len() - 1 - self.kv.num_committed(&sequence)?;
        self.host.wanted_blocks +=
            (missed_tokens / self.kv.block_size() * self.kv.groups().len()) as u64;
        let wanted = self.kv.expect_load(&sequence, prompt)?;
        if wanted.is_none() && self.sizes.host_blocks == 0 {
            return Ok(sequence);
        }

        let mut answers = Vec::new();
        for store in 0..self.config.stores.len() {
            let Some(wanted) = wanted.as_ref().filter(|it| it.needs_stores()) else { break };
            let is_good = |purpose| self.workers.is_good(store, purpose);
            let is_behind = self.loads.num_abandoned[store] >= MAX_ABANDONED_LOOKUPS;
            if is_behind || !is_good(Purpose::Lookup) || !is_good(Purpose::Read) {
                tracing::debug!(store, is_behind, "a request goes on without a store");
                answers.push(Answer::Found(Vec::new()));
                continue;
            }
            let task = Task::Lookup {
                blocks: self.stored_prompt(store, wanted),
                num_cached: wanted.num_cached(),
            };
            answers.push(Answer::Open(
                self.table.start(TransferKind::Lookup { store, sequence: sequence.id() }, task),
            ));
            self.loads.num_open += 1;
        }
        let lookup = Lookup {
            wanted,
            answers,
            asked: self.now,
            open_since: None,
            behind: None,
            refusal: None,
        };
        self.loads.waiting.insert(sequence.id(), Stage::Lookup(Box::new(lookup)));
        Ok(sequence)
    }

    fn stored_prompt(&self, store: usize, wanted: &Wanted) -> StoredPrompt {
        StoredPrompt { store, namespace: self.namespace, prefix: Arc::clone(wanted.prefix()) }
    }

    pub(super) fn end_lookup(
        &mut self,
        id: TransferId,
        store: usize,
        sequence: SequenceId,
        outcome: Outcome,
    ) {
        if let Some(Stage::Lookup(lookup)) = self.loads.waiting.get_mut(&sequence)
            && matches!(lookup.answers[store], Answer::Open(open) if open == id)
        {
            lookup.answers[store] = Answer::Found(outcome.done);
            self.loads.num_open -= 1;
        } else {
            self.loads.num_abandoned[store] -= 1;
        }
    }

    /// Takes a store's answer to be that it has nothing.
    fn abandon(&mut self, store: usize, answer: &mut Answer, reason: &str) {
        if let Answer::Open(id) = std::mem::replace(answer, Answer::Found(Vec::new())) {
            self.table.cancel(id, reason);
            self.loads.num_open -= 1;
            self.loads.num_abandoned[store] += 1;
        }
    }

    /// Tells whether a sequence still waits for blocks from a tier, a swap or a hand-off, and if not,
    /// how many of its tokens are in place. Until it has said so, the sequence cannot reserve.
    ///
    /// Poll the sequences that are next to run: a prefix from a tier takes blocks only here. If there
    /// are too few, that is [`KvError::OutOfBlocks`], to handle as after [`reserve`](Self::reserve).
    /// Whatever fails to load just leaves more tokens to compute.
    ///
    /// A long prompt also waits here until host memory has the blocks that it will evict.
    pub fn poll_load(&mut self, sequence: &Sequence) -> Result<Poll<usize>, KvError> {
        let id = sequence.id();
        let stage = match self.loads.waiting.remove(&id) {
            Some(Stage::Lookup(mut lookup)) => match self.try_load(sequence, &mut lookup) {
                Ok(Some(stage)) => stage,
                outcome => {
                    self.loads.waiting.insert(id, Stage::Lookup(lookup));
                    return outcome
                        .map(|_| Poll::Pending)
                        .inspect_err(|error| self.cancel_backlogs_if_short(error));
                }
            },
            stage => stage.unwrap_or(Stage::Ready),
        };
        if let Stage::Copying(_) = stage {
            self.loads.waiting.insert(id, stage);
            if !self.workers.is_unresponsive {
                return Ok(Poll::Pending);
            }
        }
        self.cancel_load(sequence).map(Poll::Ready)
    }

    /// Lets a sequence go on at once with the tokens that it has, and tells how many those are.
    pub fn cancel_load(&mut self, sequence: &Sequence) -> Result<usize, KvError> {
        self.forget(sequence.id());
        self.kv.stop_loading(sequence)
    }

    /// Whether every store has answered, apart from those that have since failed, got stuck or
    /// taken longer than the timeout. Those are then left out for good.
    fn is_answered(&mut self, lookup: &mut Lookup, is_late: bool) -> bool {
        for (store, answer) in lookup.answers.iter_mut().enumerate() {
            let is_hopeless = is_late || !self.workers.is_good(store, Purpose::Lookup);
            if matches!(answer, Answer::Open(_)) && is_hopeless
                || !self.workers.is_good(store, Purpose::Read)
            {
                self.abandon(store, answer, "the store is late or has failed");
            }
        }
        lookup.answers.iter().all(|answer| matches!(answer, Answer::Found(_)))
    }

    /// Has host memory take what the sequence will evict, and tells whether that is worth waiting for.
    fn make_room(&mut self, sequence: &Sequence) -> bool {
        if self.kv.would_lose_blocks(sequence) != Ok(true) {
            return false;
        }
        self.plan_offload(|kv, room| kv.begin_offload_for(sequence, room).ok()?);
        self.saves.offloading_blocks > 0
    }

    /// Gives the sequence's next stage, unless it has to wait.
    fn try_load(
        &mut self,
        sequence: &Sequence,
        lookup: &mut Lookup,
    ) -> Result<Option<Stage>, KvError> {
        // Time the whole lookup: it can wait long in a store's queue although no single call is
        // slow.
        lookup.open_since = lookup.open_since.or((self.now > lookup.asked).then_some(self.now));
        let is_overdue = |since| self.now - since >= self.config.tier_timeout;
        let is_late = self.workers.is_unresponsive || lookup.open_since.is_some_and(is_overdue);
        let is_making_room = !is_late && self.make_room(sequence);
        if !self.is_answered(lookup, is_late) || is_making_room {
            return Ok(None);
        }
        let Some(wanted) = lookup.wanted.as_ref().filter(|_| !self.workers.is_unresponsive) else {
            return Ok(Some(Stage::Ready));
        };
        let sequence = sequence.id();
        if lookup
            .behind
            .and_then(|id| self.table.loading(id))
            .is_some_and(|it| it.first_block.is_some())
        {
            return Ok(None);
        }
        let first_block = self.kv.first_missing(wanted);
        if let Some(Refusal { error, first_block: same, polls_left: polls_left @ 1.. }) =
            &mut lookup.refusal
            && *same == first_block
            && let KvError::OutOfBlocks { needed_blocks, available_blocks, .. } = error
            && *needed_blocks > self.kv.num_available_blocks()
        {
            (*available_blocks, *polls_left) = (self.kv.num_available_blocks(), *polls_left - 1);
            return Err(error.clone());
        }
        lookup.behind = self.loads.by_first_block.get(&first_block).copied();
        if let Some(leader) = lookup.behind.and_then(|id| self.table.loading(id)) {
            tracing::debug!(transfer = lookup.behind, "a request waits for another's load");
            leader.followers.push(sequence);
            return Ok(None);
        }

        let store_of = |index: usize| {
            let has = |answer: &Answer| matches!(answer, Answer::Found(found) if found.get(index) == Some(&true));
            lookup.answers.iter().position(has)
        };
        let load = match self.kv.begin_load(wanted, |index| store_of(index).is_some()) {
            Ok(load) => load,
            Err(error @ KvError::OutOfBlocks { needed_blocks, .. }) => {
                let polls_left = needed_blocks / BLOCKS_PER_POLL;
                lookup.refusal = Some(Refusal { error: error.clone(), first_block, polls_left });
                return Err(error);
            }
            Err(error) => {
                tracing::debug!(%error, "a request goes on without its load");
                return Ok(Some(Stage::Ready));
            }
        };
        let mut loading = Loading::new(load, sequence);
        let mut from_host = Vec::new();
        let mut by_store = vec![Vec::new(); self.config.stores.len()];
        for (position, &(index, block)) in loading.load.blocks().iter().enumerate() {
            let (at, id) = (position as u32, block.index() as u32);
            if let Some(slot) = loading.load.host_block(position) {
                from_host.push(PinnedCopy { at, id, slot: slot as u32 });
            } else if let Some(store) = store_of(index) {
                by_store[store].push(StoreCopy { at, id, index: index as u32 });
                loading.stores.resize(position, None);
                loading.stores.push(Some(store as u8));
            }
        }
        self.host.found_blocks += from_host.len() as u64;
        let by_store = by_store.into_iter().enumerate().filter(|(_, blocks)| !blocks.is_empty());
        let from_stores = Vec::from_iter(
            by_store.map(|(store, blocks)| (self.stored_prompt(store, wanted), blocks)),
        );
        loading.read_stores = from_stores.iter().map(|(prompt, _)| prompt.store).collect();
        loading.first_block = Some(first_block);
        Ok(Some(self.start_load(loading, Task::Load { from_host, from_stores })))
    }

    fn start_load(&mut self, loading: Loading, task: Task) -> Stage {
        if loading.load.blocks().is_empty() {
            log_if_foreign(self.kv.finish_load(loading.load, |_| None));
            return Stage::Ready;
        }
        let first_block = loading.first_block;
        let id = self.table.start(TransferKind::Load(Box::new(loading)), task);
        self.loads.by_first_block.extend(first_block.map(|block| (block, id)));
        Stage::Copying(id)
    }

    /// Has a sequence from a swap or a hand-off wait for its blocks.
    pub(super) fn await_restore(&mut self, sequence: &Sequence, load: Load, task: Task) {
        let stage = self.start_load(Loading::new(load, sequence.id()), task);
        self.loads.waiting.insert(sequence.id(), stage);
    }

    pub(super) fn end_load(&mut self, id: TransferId, loading: Loading, outcome: &Outcome) {
        let Loading { mut load, sequence, stores, first_block, .. } = loading;
        first_block.inspect(|block| _ = self.loads.by_first_block.remove(block));
        let store_of = |at: usize| stores.get(at).copied().flatten().map(usize::from);
        for &(at, tag) in outcome.tags.iter().filter(|(at, _)| outcome.is_done(*at as usize)) {
            if let Some(store) = store_of(at as usize) {
                load.tag(at as usize, self.config.stores[store].for_events(), tag);
            }
        }
        let is_from_host = |at: &usize| outcome.is_done(*at) && load.host_block(*at).is_some();
        self.host.loaded_blocks += (0..load.blocks().len()).filter(is_from_host).count() as u64;
        log_if_foreign(
            self.kv.finish_load(load, |at| outcome.is_done(at).then(|| store_of(at).unwrap_or(0))),
        );
        if let Some(stage) = self.loads.waiting.get_mut(&sequence)
            && matches!(stage, Stage::Copying(own) if *own == id)
        {
            *stage = Stage::Ready;
        }
    }

    /// Stops whatever is under way for a sequence. Blocks that are being written stay held.
    #[inline]
    pub(super) fn forget(&mut self, sequence: SequenceId) {
        const REASON: &str = "its request no longer waits";
        if self.loads.waiting.is_empty() {
            return;
        }
        match self.loads.waiting.remove(&sequence) {
            Some(Stage::Lookup(mut lookup)) => {
                let answers = lookup.answers.iter_mut().enumerate();
                answers.for_each(|(store, answer)| self.abandon(store, answer, REASON));
            }
            Some(Stage::Copying(id)) => {
                self.table.cancel(id, REASON);
                let first_block = self.table.loading(id).and_then(|it| it.first_block.take());
                first_block.inspect(|block| _ = self.loads.by_first_block.remove(block));
            }
            Some(Stage::Ready) | None => {}
        }
    }

    /// Stops whatever is under way for the sequences that the manager has released by itself.
    pub(super) fn forget_dropped(&mut self) {
        let num_dropped = self.kv.stats().dropped_sequences;
        if std::mem::replace(&mut self.loads.num_dropped, num_dropped) != num_dropped {
            let waiting = self.loads.waiting.keys().copied();
            let mut dropped = Vec::from_iter(waiting.filter(|&id| !self.kv.contains(id)));
            // The map's order differs from run to run, and plans must not.
            dropped.sort_unstable();
            dropped.into_iter().for_each(|sequence| self.forget(sequence));
        }
    }

    /// Cancels the loads whose store has failed or got stuck, or has been read for too long.
    ///
    /// The time that has `elapsed` counts against the loads that are being read now. So time in a
    /// store's queue is no timeout.
    pub(super) fn cancel_late_loads(&mut self, elapsed: Duration) {
        // The clock at a new load's start may have been set long before.
        let first_unseen = std::mem::replace(&mut self.loads.first_unseen, self.table.next_id);
        let is_charged = |id: &TransferId| *id < first_unseen && !elapsed.is_zero();
        for id in BTreeSet::from_iter(self.workers.loads_being_read().filter(is_charged)) {
            let Some(loading) = self.table.loading(id) else { continue };
            loading.read_time += elapsed;
            if loading.read_time < self.config.load_timeout {
                continue;
            }
            // Abandon the lookups that wait on this load too. Otherwise each would retry it and
            // time out in turn.
            for follower in std::mem::take(&mut loading.followers) {
                if let Some(Stage::Lookup(lookup)) = self.loads.waiting.get_mut(&follower) {
                    lookup.answers.fill_with(|| Answer::Found(Vec::new()));
                }
            }
            self.table.cancel(id, "it has taken too long");
        }
        let is_bad = |&store: &usize| !self.workers.is_good(store, Purpose::Read);
        if (0..self.config.stores.len()).any(|store| is_bad(&store)) {
            let held_up = self.table.loads().filter(|(_, it)| it.read_stores.iter().any(is_bad));
            for id in Vec::from_iter(held_up.map(|(id, _)| id)) {
                self.table.cancel(id, "its store has failed or got stuck");
            }
        }
    }
}
