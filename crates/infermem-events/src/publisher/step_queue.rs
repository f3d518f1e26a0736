//! The steps that the engine has handed over, and the thread that works through them in order.
//!
//! The translator must see every event, so no step is ever dropped. Memory is bounded by making an
//! engine that gets too far ahead wait, which costs it no more than translating for itself would.

use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use infermem_kv::{BlockKeys, Event};

use super::PublishError;

/// The events of one call of `publish`.
pub(super) struct Step {
    pub(super) events: Vec<Event>,
    /// When they were handed over, since 1970.
    pub(super) time: Duration,
    len_bytes: usize,
}

impl Step {
    pub(super) fn new(events: Vec<Event>) -> Self {
        let heap_bytes: usize = events.iter().map(heap_bytes).sum();
        let len_bytes = size_of::<Self>() + events.capacity() * size_of::<Event>() + heap_bytes;
        Self { events, time: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), len_bytes }
    }
}

fn heap_bytes(event: &Event) -> usize {
    match event {
        Event::Stored { entries, token_ids, next_token_ids, keys, .. } => {
            size_of_val(&entries[..])
                + size_of_val(&token_ids[..])
                + size_of_val(&next_token_ids[..])
                + keys.as_deref().map_or(0, key_bytes)
        }
        Event::Removed { entries, .. } => size_of_val(&entries[..]),
        Event::Offloaded { blocks, .. } => size_of_val(&blocks[..]),
        Event::Dropped { tags, .. } => size_of_val(&tags[..]),
        _ => 0,
    }
}

fn key_bytes(keys: &BlockKeys) -> usize {
    let media = keys.media().iter().map(|media| size_of_val(media) + media.digest().len());
    keys.adapter().map_or(0, |adapter| adapter.name().len())
        + keys.salt().map_or(0, <[u8]>::len)
        + media.sum::<usize>()
}

/// How far the thread has got. Any thread may wait on it.
#[derive(Default)]
pub(super) struct Progress {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    num_pushed: u64,
    num_done: u64,
    /// Of the steps that are pushed and not done.
    len_bytes: usize,
    /// The first failure that the engine has not been told of.
    failure: Option<PublishError>,
    has_stopped: bool,
}

impl Progress {
    /// Waits until every step that has been pushed by now is done.
    pub(super) fn catch_up(&self) {
        let num_pushed = self.state().num_pushed;
        self.wait_while(|state| state.num_done < num_pushed);
    }

    fn wait_while(&self, is_behind: impl Fn(&State) -> bool) {
        drop(self.changed.wait_while(self.state(), |it| !it.has_stopped && is_behind(it)));
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state());
        self.changed.notify_all();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Wakes whoever waits for the thread when it ends, even by a panic.
struct Running(Arc<Progress>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.update(|state| state.has_stopped = true);
    }
}

/// Finishes the steps and stops the thread when dropped.
pub(super) struct StepQueue {
    pub(super) progress: Arc<Progress>,
    max_bytes: usize,
    /// `None` only while dropping.
    thread: Option<(Sender<Step>, JoinHandle<()>)>,
}

impl StepQueue {
    pub(super) fn start(
        progress: Arc<Progress>,
        max_bytes: usize,
        mut work: impl FnMut(Step) -> Result<(), PublishError> + Send + 'static,
    ) -> Result<Self, PublishError> {
        let ((queue, steps), running) = (mpsc::channel::<Step>(), Running(progress.clone()));
        let run = move || {
            for step in steps {
                let len_bytes = step.len_bytes;
                // Only the first failure is kept for `check`, which may never be called again.
                let outcome = work(step)
                    .inspect_err(|error| tracing::warn!(%error, "cannot publish KV events"));
                running.0.update(|state| {
                    state.num_done += 1;
                    state.len_bytes -= len_bytes;
                    state.failure = state.failure.take().or(outcome.err());
                });
            }
        };
        let thread = thread::Builder::new().name("kv-events-hash".into()).spawn(run);
        Ok(Self {
            progress,
            max_bytes,
            thread: Some((queue, thread.map_err(PublishError::Thread)?)),
        })
    }

    /// Queues a step, and waits for as long as the queue is over its limit.
    pub(super) fn push(&self, step: Step) {
        let mut state = self.progress.state();
        state.num_pushed += 1;
        state.len_bytes += step.len_bytes;
        drop(state);
        if let Some((queue, _)) = &self.thread {
            // This fails only if the thread has stopped, which `check` tells.
            let _ = queue.send(step);
        }
        self.progress.wait_while(|state| state.len_bytes > self.max_bytes);
    }

    /// Gives the first failure since the last check.
    pub(super) fn check(&self) -> Result<(), PublishError> {
        let mut state = self.progress.state();
        state
            .failure
            .take()
            .or(state.has_stopped.then_some(PublishError::Stopped))
            .map_or(Ok(()), Err)
    }
}

impl Drop for StepQueue {
    fn drop(&mut self) {
        if let Some((queue, thread)) = self.thread.take() {
            drop(queue);
            let _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::SyncSender;

    use infermem_kv::{KvManager, Prompt};

    use super::*;

    type Outcome = Result<(), PublishError>;

    fn step(len_bytes: usize) -> Step {
        Step { len_bytes, ..Step::new(Vec::new()) }
    }

    /// A queue whose thread finishes a step only when it is sent that step's outcome, and panics
    /// once it can be sent none.
    fn gated(max_bytes: usize) -> (StepQueue, SyncSender<Outcome>) {
        let (gate, outcomes) = mpsc::sync_channel(0);
        let work = move |_| outcomes.recv().expect("a planted panic");
        (StepQueue::start(Arc::default(), max_bytes, work).unwrap(), gate)
    }

    #[test]
    fn the_engine_waits_only_while_the_queue_is_over_its_limit() {
        let (step_queue, gate) = gated(100);
        (0..4).for_each(|_| step_queue.push(step(25)));
        assert_eq!(step_queue.progress.state().num_done, 0);

        thread::scope(|scope| {
            let engine = scope.spawn(|| {
                step_queue.push(step(50));
                step_queue.progress.state().num_done
            });
            while step_queue.progress.state().num_pushed < 5 {
                thread::yield_now();
            }
            (0..2).for_each(|_| gate.send(Ok(())).unwrap());
            assert_eq!(engine.join().unwrap(), 2);
        });
        (0..3).for_each(|_| gate.send(Ok(())).unwrap());
        step_queue.progress.catch_up();
        assert_eq!(step_queue.progress.state().len_bytes, 0);
    }

    #[test]
    fn a_failure_is_told_once_and_later_steps_go_on() {
        let (step_queue, gate) = gated(100);
        for outcome in [Err(PublishError::Socket("first".into())), Ok(())] {
            step_queue.push(step(1));
            gate.send(outcome).unwrap();
        }
        step_queue.progress.catch_up();
        assert!(matches!(step_queue.check(), Err(PublishError::Socket(cause)) if cause == "first"));
        assert!(step_queue.check().is_ok());
    }

    #[test]
    fn a_thread_that_panics_is_an_error_and_never_a_hang() {
        let (step_queue, gate) = gated(0);
        drop(gate);
        for _ in 0..2 {
            step_queue.push(step(1));
            step_queue.progress.catch_up();
            assert!(matches!(step_queue.check(), Err(PublishError::Stopped)));
        }
    }

    #[test]
    fn a_steps_size_counts_its_tokens_and_keys() {
        let mut kv = KvManager::builder(100, 16).events(true).build().unwrap();
        let (tokens, salt) = ([7; 1600], [1; 50_000]);
        let seq = kv.admit(Prompt::new(&tokens).salt(&salt)).unwrap();
        kv.reserve(&seq, tokens.len()).unwrap();
        kv.commit(&seq, &tokens).unwrap();
        let len_bytes = Step::new(kv.drain_events().collect()).len_bytes;
        assert!((57_200..58_200).contains(&len_bytes), "{len_bytes}");
    }
}
