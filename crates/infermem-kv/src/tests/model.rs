//! A naive model of an engine's memory. Each slot holds a digest of everything that its K and V
//! depend on, so reading another request's data, or stale data, shows at once.

use std::{
    collections::VecDeque,
    hash::{DefaultHasher, Hash, Hasher},
};

use crate::{BlockCopy, BlockId, Group, KvManager, Metadata, Sequence};

pub(super) fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The earlier tokens that computing the token at `at` reads.
fn attended(group: Group, at: usize) -> impl Iterator<Item = usize> {
    (0..at).filter(move |&token| match group {
        Group::Full => true,
        Group::Window { window_tokens } => at - token < window_tokens,
        Group::SinkWindow { window_tokens, sink_tokens } => {
            at - token < window_tokens || token < sink_tokens
        }
        Group::Chunked { chunk_tokens } => at / chunk_tokens == token / chunk_tokens,
        Group::Recurrent { .. } => token + 1 == at,
        Group::Cross => false,
    })
}

/// The tokens that `group` must have in order to go on after `len`. A draft layer may go back over
/// the last few.
pub(super) fn needed_tokens(
    kv: &KvManager,
    group: Group,
    len: usize,
) -> impl Iterator<Item = usize> + use<> {
    let is_paged = !matches!(group, Group::Recurrent { .. } | Group::Cross);
    let from = len.saturating_sub(if is_paged { kv.index.shape.draft_depth as usize } else { 0 });
    attended(group, from).chain(from..len)
}

/// The fewest blocks in which a sequence can reach `num_tokens`.
pub(super) fn least_blocks(kv: &KvManager, num_tokens: usize, encoder_tokens: usize) -> usize {
    let size = kv.block_size();
    let of_group = |group: Group, start: usize| match group {
        Group::Recurrent { .. } => 1,
        Group::Cross => encoder_tokens.div_ceil(size),
        _ => {
            let indexed = start.saturating_sub(kv.index.shape.draft_depth as usize) / size * size;
            let held = needed_tokens(kv, group, indexed).chain(indexed..start);
            let mut blocks = Vec::from_iter(held.map(|token| token / size));
            blocks.dedup();
            blocks.len() + 1
        }
    };
    let longest_chunk = kv.groups().iter().map(|group| match group {
        Group::Chunked { chunk_tokens } => chunk_tokens / size + 2,
        _ => 1,
    });
    let starts = (0..num_tokens).step_by(size).rev().take(longest_chunk.max().unwrap());
    starts.map(|start| kv.groups().iter().map(|&group| of_group(group, start)).sum()).max().unwrap()
}

/// One sequence's part in a step.
pub(super) struct Work<'a> {
    pub(super) sequence: &'a Sequence,
    pub(super) owner: u64,
    /// What each of its slots must hold, this step's included.
    pub(super) contents: Vec<u64>,
    /// What its recurrent states must hold after each token.
    pub(super) states: Vec<u64>,
    /// What cross attention's slots must hold.
    pub(super) encoded: Vec<u64>,
    pub(super) start: usize,
    /// Where a draft layer starts to write, which may be before the step.
    pub(super) first_written: usize,
    pub(super) num_drafts: usize,
    /// The tables of a worker that only appends to them, by group.
    pub(super) worker_tables: Option<&'a mut Vec<Vec<usize>>>,
}

struct Launch {
    owner: u64,
    group: usize,
    contents: Vec<u64>,
    start: usize,
    first_written: usize,
    num_drafts: usize,
    table: Vec<usize>,
}

/// What comes before a step's kernels, and the kernels.
#[derive(Default)]
struct Queued {
    copies: Vec<BlockCopy>,
    clears: Vec<BlockId>,
    launches: Vec<Launch>,
}

/// Stands for a group in a slot of zeros.
const CLEARED: usize = usize::MAX - 1;

/// The group that wrote a slot, and what it wrote.
pub(super) type Slot = (usize, u64);

/// A device with one stream, which runs steps in order but only when asked.
pub(super) struct Memory {
    groups: Vec<Group>,
    block_size: usize,
    slots: Vec<Slot>,
    num_steps_run: usize,
    queue: VecDeque<Queued>,
    /// Whether kernels read their last block whole, and so need all of it to be finite.
    reads_whole_blocks: bool,
}

impl Memory {
    pub(super) fn new(kv: &KvManager, reads_whole_blocks: bool) -> Self {
        let slots = vec![(usize::MAX, 0); kv.num_storage_blocks() * kv.block_size()];
        Self {
            groups: kv.groups().to_vec(),
            block_size: kv.block_size(),
            slots,
            num_steps_run: 0,
            queue: VecDeque::new(),
            reads_whole_blocks,
        }
    }

    /// Gives up the memory of a pool that has shrunk, or adds stale memory to one that has grown.
    pub(super) fn resize(&mut self, kv: &KvManager) {
        self.wait_for_all();
        self.slots.resize(kv.num_storage_blocks() * self.block_size, (usize::MAX, 0));
    }

    /// Prepares a step and queues it.
    pub(super) fn launch(&mut self, kv: &mut KvManager, batch: &mut [Work<'_>]) {
        let has_tokens = |work: &Work<'_>| work.start < work.contents.len();
        let encodes = Vec::from_iter(
            batch.iter().map(|work| has_tokens(work) && kv.needs_encoder(work.sequence).unwrap()),
        );
        let num_tokens: usize = batch.iter().map(|work| work.contents.len() - work.start).sum();
        let num_slots = num_tokens + batch.iter().map(|work| work.encoded.len()).sum::<usize>();
        let lens = Vec::from_iter((0..self.groups.len()).map(|group| {
            Vec::from_iter(
                batch.iter().map(|work| kv.block_table(work.sequence, group).unwrap().len()),
            )
        }));
        let width = lens.iter().flatten().copied().max().unwrap_or(0);
        let mut outputs =
            vec![(vec![-7; batch.len() * width], vec![-7; num_slots]); self.groups.len()];
        let mut metadata: Vec<_> = outputs
            .iter_mut()
            .map(|(tables, slots)| Metadata::new().block_tables(tables, width).slot_mapping(slots))
            .collect();
        let step = kv.prepare(batch.iter().map(|work| work.sequence), &mut metadata).unwrap();
        assert_eq!(step.num_tokens, num_tokens);

        let mut launches = Vec::new();
        for (group, (tables, slots)) in outputs.into_iter().enumerate() {
            let mut slots = slots.into_iter();
            for (row, work) in batch.iter_mut().enumerate().filter(|(_, work)| has_tokens(work)) {
                let sent =
                    tables[row * width..][..lens[group][row]].iter().map(|&block| block as usize);
                let table = match &mut work.worker_tables {
                    Some(tables) => {
                        tables.resize(self.groups.len(), Vec::new());
                        let len = tables[group].len();
                        tables[group].extend(sent.skip(len));
                        tables[group].clone()
                    }
                    None => sent.collect(),
                };
                let (contents, first_slot, first_written) = match self.groups[group] {
                    Group::Recurrent { .. } => (&work.states, work.states.len(), work.start),
                    Group::Cross if encodes[row] => (&work.encoded, 0, 0),
                    Group::Cross => (&work.encoded, work.encoded.len(), work.encoded.len()),
                    _ => (&work.contents, work.start, work.first_written),
                };
                let (owner, start, num_drafts) = (work.owner, work.start, work.num_drafts);
                let launch = Launch {
                    owner,
                    group,
                    contents: contents.clone(),
                    start,
                    first_written,
                    num_drafts,
                    table,
                };
                for token in first_slot..contents.len() {
                    assert_eq!(slots.next(), Some(self.slot(&launch, token) as i64), "wrong slot");
                }
                launches.push(launch);
            }
            assert!(slots.all(|slot| slot == Metadata::PADDING_SLOT));
        }
        self.queue.push_back(Queued {
            copies: step.copies.to_vec(),
            clears: step.clears.to_vec(),
            launches,
        });
    }

    fn slot(&self, launch: &Launch, token: usize) -> usize {
        launch.table[token / self.block_size] * self.block_size + token % self.block_size
    }

    /// How many steps of `owner` are queued.
    pub(super) fn num_queued(&self, owner: u64) -> usize {
        self.queue.iter().filter(|step| step.launches.iter().any(|it| it.owner == owner)).count()
    }

    /// Runs steps until `owner` has none left that starts before `end`.
    pub(super) fn wait(&mut self, owner: u64, end: usize) {
        let is_awaited = |launch: &Launch| launch.owner == owner && launch.start < end;
        while self.queue.iter().any(|step| step.launches.iter().any(is_awaited)) {
            self.run_one();
        }
    }

    pub(super) fn wait_for_all(&mut self) {
        while !self.queue.is_empty() {
            self.run_one();
        }
    }

    /// Queues copies ahead of their step.
    pub(super) fn copy(&mut self, copies: &[BlockCopy]) {
        self.queue.push_back(Queued { copies: copies.to_vec(), ..Queued::default() });
    }

    /// Marks the steps queued so far.
    pub(super) fn fence(&self) -> usize {
        self.num_steps_run + self.queue.len()
    }

    /// A block as a side stream finds it, having waited for `fence` and no more.
    pub(super) fn block_after(&mut self, fence: usize, block: BlockId) -> &mut [Slot] {
        while self.num_steps_run < fence {
            self.run_one();
        }
        &mut self.slots[block.index() * self.block_size..][..self.block_size]
    }

    /// The blocks that `owner`'s queued steps will read or write.
    pub(super) fn blocks_in_flight(&self, owner: u64) -> Vec<usize> {
        let block = |launch: &Launch, token: usize| launch.table[token / self.block_size];
        let touched = |launch: &Launch| match self.groups[launch.group] {
            Group::Recurrent { .. } => launch.table[..=launch.num_drafts].to_vec(),
            _ => self.tokens_read(launch).map(|token| block(launch, token)).collect(),
        };
        let launches = self.queue.iter().flat_map(|step| &step.launches);
        launches.filter(|launch| launch.owner == owner).flat_map(touched).collect()
    }

    fn tokens_read(&self, launch: &Launch) -> impl Iterator<Item = usize> + use<> {
        let group = self.groups[launch.group];
        let from = if group == Group::Cross { 0 } else { launch.first_written };
        attended(group, from).chain(from..launch.contents.len())
    }

    fn run_one(&mut self) {
        let Queued { copies, clears, launches } = self.queue.pop_front().unwrap();
        self.num_steps_run += 1;
        let size = self.block_size;
        // Backwards, since the order must not matter.
        for BlockCopy { source, destination } in copies.into_iter().rev() {
            assert!(!clears.contains(&source) && !clears.contains(&destination));
            self.slots.copy_within(
                source.index() * size..(source.index() + 1) * size,
                destination.index() * size,
            );
        }
        clears
            .iter()
            .for_each(|block| self.slots[block.index() * size..][..size].fill((CLEARED, 0)));
        // All rows write before any reads, as in one kernel launch.
        let (recurrent, paged): (Vec<_>, Vec<_>) =
            launches.iter().partition(|l| self.groups[l.group].is_recurrent());
        for launch in &paged {
            for token in launch.first_written..launch.contents.len() {
                let slot = self.slot(launch, token);
                assert!(slot >= size, "a token was given the null block");
                self.slots[slot] = (launch.group, launch.contents[token]);
            }
        }
        for launch in recurrent {
            let state = |draft: usize| launch.table[draft] * size;
            if launch.start > 0 {
                assert_eq!(
                    self.slots[state(0)],
                    (launch.group, launch.contents[launch.start - 1]),
                    "wrong state"
                );
            }
            for draft in 0..=launch.num_drafts {
                assert_ne!(state(draft), 0, "a state was given the null block");
                if let Some(last) =
                    (launch.contents.len() + draft).checked_sub(launch.num_drafts + 1)
                {
                    self.slots[state(draft)..][..size].fill((launch.group, launch.contents[last]));
                }
            }
        }
        for launch in paged {
            for token in self.tokens_read(launch) {
                let expected = (launch.group, launch.contents[token]);
                assert_eq!(
                    self.slots[self.slot(launch, token)],
                    expected,
                    "wrong K and V at {token}"
                );
            }
            let len = launch.contents.len();
            for token in (len..len.next_multiple_of(size)).filter(|_| self.reads_whole_blocks) {
                let (writer, _) = self.slots[self.slot(launch, token)];
                assert!([launch.group, CLEARED].contains(&writer), "foreign bytes at {token}");
            }
        }
    }
}
