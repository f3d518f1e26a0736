//! Queued stream work, and the seeded order in which it runs.
//!
//! Nothing runs when it is queued. It runs on the thread that waits for it or polls it, so one
//! thread and one seed always give the same order.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::call::Call;
use crate::error::{INVALID_HANDLE, Result, misuse, require};
use crate::host_function::HostFunction;
use crate::kernel::Kernel;
use crate::span::Span;
use crate::state::State;
use crate::transfer::Transfer;
use crate::types::{CUcontext, CUstream};

/// A place in a stream, reached once `count` of its operations are done.
#[derive(Clone, Copy)]
pub struct SyncPoint {
    pub stream: CUstream,
    pub count: u64,
}

#[derive(Clone)]
pub enum Work {
    /// An event's record or a wait, which matter only for their place.
    Nothing,
    /// Copies or fills, in no particular order.
    Transfers(Vec<Transfer>),
    Kernel(Kernel),
    Allocate {
        address: usize,
        id: usize,
    },
    Free {
        address: usize,
        id: usize,
    },
    Host(HostFunction),
    /// A host function that has started and not yet returned.
    Running,
}

pub struct Operation {
    call: &'static str,
    after: Vec<SyncPoint>,
    pub work: Work,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Legacy,
    PerThread(usize),
    Created,
    /// Its handle is dead, but its work still runs.
    Destroyed,
}

pub struct Stream {
    pub context: CUcontext,
    pub role: Role,
    /// Whether it takes turns with the legacy stream.
    pub blocking: bool,
    pub queue: VecDeque<Operation>,
    done: u64,
}

impl Stream {
    pub fn new(context: CUcontext, role: Role, blocking: bool) -> Self {
        Self { context, role, blocking, queue: VecDeque::new(), done: 0 }
    }

    /// Whether new work here waits for the earlier work of `other` without being told to.
    fn follows(&self, other: &Self) -> bool {
        let either_is_legacy = self.role == Role::Legacy || other.role == Role::Legacy;
        self.context == other.context && self.blocking && other.blocking && either_is_legacy
    }
}

impl State {
    pub fn reached(&self, point: SyncPoint) -> bool {
        self.streams.get(&point.stream).is_none_or(|stream| stream.done >= point.count)
    }

    /// The ends of the chosen streams that have work pending.
    pub fn tails(&self, chosen: impl Fn(&Stream) -> bool) -> Vec<SyncPoint> {
        let busy = self.streams.iter().filter(|(_, s)| !s.queue.is_empty() && chosen(s));
        busy.map(|(&stream, s)| SyncPoint { stream, count: s.done + s.queue.len() as u64 })
            .collect()
    }

    /// What must be done before work queued on `stream` now could start.
    pub fn ahead_of(&self, stream: CUstream) -> Vec<SyncPoint> {
        let Some(stream) = self.streams.get(&stream) else { return Vec::new() };
        self.tails(|other| std::ptr::eq(stream, other) || stream.follows(other))
    }

    /// The place of the last chosen operation in each stream that has one.
    pub fn last_of(&self, chosen: impl Fn(&Stream, &Work) -> bool) -> Vec<SyncPoint> {
        let last = |(&stream, s): (&CUstream, &Stream)| {
            let index = s.queue.iter().rposition(|operation| chosen(s, &operation.work))?;
            Some(SyncPoint { stream, count: s.done + index as u64 + 1 })
        };
        self.streams.iter().filter_map(last).collect()
    }

    /// The streams whose next operation could run now and brings `points` nearer.
    fn ready_for(&self, points: &[SyncPoint]) -> Vec<CUstream> {
        let (mut wanted, mut seen, mut ready) = (points.to_vec(), Vec::new(), Vec::new());
        while let Some(point) = wanted.pop() {
            if self.reached(point) || seen.contains(&point.stream) {
                continue;
            }
            seen.push(point.stream);
            let next = &self.streams[&point.stream].queue[0];
            if !next.after.iter().all(|&point| self.reached(point)) {
                wanted.extend(&next.after);
            } else if !matches!(next.work, Work::Running) {
                ready.push(point.stream);
            }
        }
        ready
    }

    /// Runs one operation that `points` need. False if there is none that can run.
    pub fn step_towards(&mut self, points: &[SyncPoint]) -> bool {
        let ready = self.ready_for(points);
        if !ready.is_empty() {
            let index = self.pick(ready.len());
            self.run_next(ready[index]);
        }
        !ready.is_empty()
    }

    pub fn step_towards_a_free(&mut self) -> bool {
        self.step_towards(&self.last_of(|_, work| matches!(work, Work::Free { .. })))
    }

    /// The chance in eight that a step goes to any stream, and not to the ones waited for. Both
    /// extremes are needed: one starves a long stream, and the other lets it overtake.
    fn pick_fairness(&mut self) -> usize {
        [0, 0, 4, 7][self.pick(4)]
    }

    fn step(&mut self, points: &[SyncPoint], fairness: usize) -> bool {
        (self.pick(8) < fairness && self.step_towards(&self.tails(|_| true)))
            || self.step_towards(points)
    }

    fn run_next(&mut self, stream: CUstream) {
        let Some(next) = self.streams.get_mut(&stream).and_then(|s| s.queue.front_mut()) else {
            return;
        };
        let call = next.call;
        let outcome = match std::mem::replace(&mut next.work, Work::Running) {
            Work::Nothing | Work::Running => Ok(()),
            Work::Transfers(transfers) => self.transfer(transfers),
            Work::Kernel(kernel) => self.run_kernel(&kernel),
            Work::Allocate { address, .. } if self.is_graph_memory(address) => {
                self.set_graph_memory_usable(address, true)
            }
            Work::Free { address, .. } if self.is_graph_memory(address) => {
                self.set_graph_memory_usable(address, false)
            }
            Work::Allocate { address, id } => {
                if let Some(region) = self.regions.get_mut(&address).filter(|r| r.id == id) {
                    region.usable = true;
                }
                Ok(())
            }
            Work::Free { address, id } => self.free_in_stream_order(address, id),
            Work::Host(function) => match function.start(stream) {
                Ok(true) => Ok(()),
                Ok(false) => return,
                Err(fault) => Err(fault),
            },
        };
        if let Some(rule) = outcome.err().and_then(|fault| fault.violation) {
            self.record_violation(call, &rule);
        }
        self.complete_next(stream);
    }

    /// The starts of the regions that work touches. A kernel is taken to touch what it points to.
    fn touched_by(&self, work: &Work) -> Vec<usize> {
        match work {
            Work::Transfers(transfers) => {
                let regions = transfers.iter().flat_map(Transfer::spans).flat_map(Span::regions);
                regions.map(|(start, _)| start).collect()
            }
            Work::Kernel(kernel) => {
                kernel.words().filter_map(|word| Some(self.region_at(word)?.0)).collect()
            }
            Work::Allocate { address, .. } | Work::Free { address, .. }
                if self.is_graph_memory(*address) =>
            {
                vec![*address]
            }
            _ => Vec::new(),
        }
    }

    pub fn complete_next(&mut self, handle: CUstream) {
        let Some(stream) = self.streams.get_mut(&handle) else { return };
        stream.queue.pop_front();
        stream.done += 1;
        if stream.role == Role::Destroyed && stream.queue.is_empty() {
            self.streams.remove(&handle);
        }
    }
}

impl Call {
    /// Queues work, which also waits for `event`, and gives the place just after it.
    pub fn enqueue(
        &mut self,
        handle: CUstream,
        work: Work,
        event: Option<SyncPoint>,
    ) -> Result<SyncPoint> {
        let mut after = self.ahead_of(handle);
        after.extend(event);
        let touched = self.touched_by(&work);
        let operation = Operation { call: self.name, after, work };
        let Some(stream) = self.streams.get_mut(&handle) else {
            return Err(misuse(INVALID_HANDLE, "the stream was destroyed during the call"));
        };
        stream.queue.push_back(operation);
        let count = stream.done + stream.queue.len() as u64;
        for start in touched {
            if let Some(region) = self.regions.get_mut(&start) {
                region.uses.insert(handle, count);
            }
        }
        Ok(SyncPoint { stream: handle, count })
    }

    /// Queues work, or adds it to the stream's capture.
    pub fn submit(&mut self, stream: CUstream, work: Work) -> Result {
        match self.capture {
            Some(graph) => self.capture_work(graph, stream, work),
            None => _ = self.enqueue(stream, work, None)?,
        }
        Ok(())
    }

    /// A wait that the program asked for. On a GPU, a thread that does not sleep would spin.
    pub fn synchronize(&mut self, points: &[SyncPoint], sleeps: bool) -> Result {
        if !sleeps && !points.iter().all(|&point| self.reached(point)) {
            self.spinning_waits += 1;
        }
        self.wait(points)
    }

    /// Runs work until `points` are reached. The lock is let go while a host function is in the way.
    pub fn wait(&mut self, points: &[SyncPoint]) -> Result {
        let fairness = self.pick_fairness();
        let mut stuck_since = None;
        while !points.iter().all(|&point| self.reached(point)) {
            if self.step(points, fairness) {
                stuck_since = None;
                continue;
            }
            // What blocks the host function may itself be waiting for another stream.
            let host_functions = self.host_functions(None);
            if self.step_towards(&host_functions) {
                continue;
            }
            let patience = Duration::from_millis(self.patience_ms);
            let left =
                patience.saturating_sub(stuck_since.get_or_insert_with(Instant::now).elapsed());
            require!(
                !left.is_zero(),
                LAUNCH_TIMEOUT,
                "deadlock: waited {patience:?} for a host function"
            );
            self.sleep(left);
        }
        Ok(())
    }

    /// Runs a little work, perhaps none, and says whether `points` are reached.
    pub fn poll(&mut self, points: &[SyncPoint]) -> bool {
        let fairness = self.pick_fairness();
        for _ in 0..[0, 1, 2, 16][self.pick(4)] {
            if points.iter().all(|&point| self.reached(point)) || !self.step(points, fairness) {
                break;
            }
        }
        points.iter().all(|&point| self.reached(point))
    }
}
