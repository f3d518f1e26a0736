//! The verbs for tiers, swapping and hand-off. Each is the [`TieredManager`]'s, with plans and
//! reports passed straight to and from the worker. Only `wait`, `flush` and `reset_to` wait.

use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::tier::{TierStats, TieredManager};
use crate::{
    Export, FlushError, KvCache, KvError, Sequence, Swapped, TransferError, wire::Message,
};

const OFFLOAD_TIMEOUT: Duration = Duration::from_secs(10);

impl KvCache {
    /// Gives the manager the worker's reports, and the worker the manager's plans, until neither has
    /// anything to say. Tells whether some transfer has given its blocks back.
    pub(crate) fn exchange(&mut self) -> bool {
        let (Some(worker), manager) = (&mut self.worker, &mut self.manager) else { return false };
        let num_transfers = manager.num_transfers();
        loop {
            let reported = manager.finish_transfers([worker.poll()]);
            let plan = manager.take_transfers();
            let started = worker.start(&plan);
            debug_assert_eq!(reported.and(started), Ok(()), "the two are made for each other");
            if plan.is_empty() {
                return manager.num_transfers() < num_transfers;
            }
        }
    }

    /// Makes a call that needs no news of the worker, and has the worker start what it has planned.
    pub(crate) fn then_start<T>(&mut self, call: impl FnOnce(&mut TieredManager) -> T) -> T {
        let outcome = call(&mut self.manager);
        if let Some(worker) = &mut self.worker {
            let started = worker.start(&self.manager.take_transfers());
            debug_assert_eq!(started, Ok(()), "the two are made for each other");
        }
        outcome
    }

    /// Makes a call between two exchanges.
    pub(crate) fn between_exchanges<T>(&mut self, call: impl FnOnce(&mut TieredManager) -> T) -> T {
        self.exchange();
        let outcome = call(&mut self.manager);
        self.exchange();
        outcome
    }

    /// After a failure, tries `call` again if some transfer turns out to be over.
    #[inline]
    pub(crate) fn retrying<T, E>(
        &mut self,
        call: impl Fn(&mut TieredManager) -> Result<T, E>,
    ) -> Result<T, E> {
        call(&mut self.manager)
            .or_else(|error| if self.exchange() { call(&mut self.manager) } else { Err(error) })
    }

    /// As [`between_exchanges`](Self::between_exchanges), for a call that takes blocks.
    fn between_exchanges_retrying<T, E>(
        &mut self,
        call: impl Fn(&mut TieredManager) -> Result<T, E>,
    ) -> Result<T, E> {
        self.exchange();
        // After a refusal, `num_transfers` must still tell whether waiting can help.
        self.retrying(call).inspect(|_| _ = self.exchange())
    }

    /// Tells whether a sequence still waits for blocks, and if not, how many of its tokens are in
    /// place. See [`TieredManager::poll_load`].
    ///
    /// ```
    /// # use std::time::{Duration, Instant};
    /// use infermem::{DType, Device, KvCache, KvLayout, Prompt, tier::HostStore};
    ///
    /// let mut cache = KvCache::builder(&Device::host(), KvLayout::new(2, 2, 64, DType::BF16))
    ///     .num_blocks(3)
    ///     .fingerprint(b"digest of the weights")
    ///     .tier(HostStore::new(1 << 20))
    ///     .build()?;
    /// let epoch = Instant::now();
    /// // Each prompt pushes the last off the device.
    /// for (token, expected) in [(1, 0), (2, 0), (1, 32)] {
    ///     let tokens = [token; 48];
    ///     let seq = cache.admit(Prompt::new(&tokens))?;
    ///     while cache.poll_load(&seq)?.is_pending() {
    ///         cache.wait(Duration::from_millis(10)); // or run a step of the other requests
    ///         cache.advance(epoch.elapsed());
    ///     }
    ///     assert_eq!(cache.num_committed(&seq)?, expected);
    ///     cache.reserve(&seq, 48 - expected)?;
    ///     cache.commit(&seq, &tokens[expected..])?;
    ///     cache.release(seq)?;
    ///     cache.flush(Duration::from_secs(60))?;
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn poll_load(&mut self, sequence: &Sequence) -> Result<Poll<usize>, KvError> {
        self.between_exchanges_retrying(|manager| manager.poll_load(sequence))
    }

    /// Lets a sequence go on at once with the tokens that it has, and tells how many those are.
    pub fn cancel_load(&mut self, sequence: &Sequence) -> Result<usize, KvError> {
        self.then_start(|manager| manager.cancel_load(sequence))
    }

    /// Whether blocks are on their way to or from the device, or waiting for a tier that is in good
    /// health. An engine with nothing to run calls [`advance`](Self::advance) and then
    /// [`wait`](Self::wait), until this is false.
    pub fn is_transferring(&self) -> bool {
        self.manager.is_transferring()
    }

    /// Sleeps until some transfer has got further since this or [`advance`](Self::advance) was last
    /// called, and tells whether that was within `timeout`. It is for when there is nothing to compute:
    /// advance, poll what is waiting, and then wait.
    pub fn wait(&self, timeout: Duration) -> bool {
        self.worker.as_ref().is_some_and(|worker| worker.wait(timeout))
    }

    /// As [`wait`](Self::wait), for an engine that sleeps on other things too. If no transfer has got
    /// further, the next that does wakes the context's waker, once and from another thread. Only the
    /// latest waker is kept.
    ///
    /// Any [`Waker`](std::task::Waker) will do, such as one that writes to a channel, so this needs no
    /// async runtime. Timeouts go by [`advance`](Self::advance), and wake nobody.
    pub fn poll_wait(&self, context: &mut Context<'_>) -> Poll<()> {
        self.worker.as_ref().map_or(Poll::Pending, |worker| worker.poll_wait(context))
    }

    /// What each tier has done, in the order in which they were given, as of the last
    /// [`advance`](Self::advance) or poll.
    pub fn tier_stats(&self) -> Vec<TierStats> {
        self.manager.tier_stats()
    }

    /// Waits until every store has all that is cached on the device, as durably as it can, and host
    /// memory has the idle blocks. Call it before the process exits. While a [published](Self::publish)
    /// step is still to be prepared, the tiers are given nothing.
    ///
    /// The error names the first tier that has failed to store or clear since the last flush, or that
    /// is not done within `timeout`. The other tiers are flushed all the same. A store that has failed
    /// is given everything again, so a flush can be retried.
    pub fn flush(&mut self, timeout: Duration) -> Result<(), FlushError> {
        let start = Instant::now();
        self.between_exchanges(TieredManager::start_flush);
        while self.manager.is_flushing() && start.elapsed() < timeout {
            self.wait(timeout.saturating_sub(start.elapsed()));
            self.exchange();
        }
        self.between_exchanges(|manager| manager.finish_flush(timeout))
    }

    /// Forgets everything cached, in the tiers too. See [`TieredManager::reset`].
    pub fn reset(&mut self) -> Result<(), KvError> {
        self.between_exchanges_retrying(TieredManager::reset)
    }

    /// Goes on with the weights of another fingerprint. See [`TieredManager::reset_to`].
    ///
    /// It first waits, for up to ten seconds, until host memory has the blocks that are on the device.
    pub fn reset_to(&mut self, fingerprint: &[u8]) -> Result<(), TransferError> {
        self.worker.as_ref().ok_or(TransferError::NoFingerprint)?;
        self.exchange();
        let (start, is_unused) = (Instant::now(), self.num_sequences() == 0);
        while is_unused
            && self.then_start(TieredManager::offload_idle)
            && start.elapsed() < OFFLOAD_TIMEOUT
        {
            self.wait(OFFLOAD_TIMEOUT.saturating_sub(start.elapsed()));
            self.exchange();
        }
        self.between_exchanges_retrying(|manager| manager.reset_to(fingerprint))
    }

    /// Starts copying a sequence to the swap space. See [`TieredManager::swap_out`].
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use infermem::{DType, Device, KvCache, KvLayout, Prompt};
    /// # let layout = KvLayout::new(2, 2, 64, DType::BF16);
    /// let mut cache = KvCache::builder(&Device::host(), layout).num_blocks(8).swap_bytes(1 << 20).build()?;
    /// # let seq = cache.admit(Prompt::new(&[7; 20]))?;
    /// # cache.reserve(&seq, 20)?;
    /// # cache.commit(&seq, &[7; 20])?;
    /// let swapped = cache.swap_out(&seq)?;
    /// cache.release(seq)?;
    ///
    /// let seq = cache.swap_in(&swapped)?;
    /// while cache.poll_load(&seq)?.is_pending() {
    ///     cache.wait(Duration::from_millis(10));
    /// }
    /// assert_eq!(cache.num_committed(&seq)?, 20);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn swap_out(&mut self, sequence: &Sequence) -> Result<Swapped, TransferError> {
        self.then_start(|manager| manager.swap_out(sequence))
    }

    /// Starts a sequence from a swapped one. See [`TieredManager::swap_in`].
    pub fn swap_in(&mut self, swapped: &Swapped) -> Result<Sequence, TransferError> {
        self.between_exchanges_retrying(|manager| manager.swap_in(swapped))
    }

    /// Holds a sequence's K and V for another process to fetch. See [`TieredManager::export`].
    ///
    /// ```
    /// # use std::{task::Poll, time::Duration};
    /// # use infermem::{DType, Device, KvCache, KvLayout, Prompt};
    /// # let layout = KvLayout::new(2, 2, 64, DType::BF16);
    /// # let build = || KvCache::builder(&Device::host(), layout.clone()).num_blocks(8).fingerprint(b"m").build();
    /// # let (mut prefill, mut decode) = (build()?, build()?);
    /// # let seq = prefill.admit(Prompt::new(&[7; 20]))?;
    /// # prefill.reserve(&seq, 20)?;
    /// # prefill.commit(&seq, &[7; 20])?;
    /// let export = prefill.export(&seq, Duration::from_secs(30))?;
    /// prefill.release(seq)?;
    /// let message = loop {
    ///     match prefill.poll_export(&export)? {
    ///         Poll::Ready(message) => break message,
    ///         Poll::Pending => prefill.wait(Duration::from_millis(10)),
    ///     };
    /// };
    ///
    /// let (seq, tokens) = decode.import(&message)?; // in another process
    /// while decode.poll_load(&seq)?.is_pending() {
    ///     decode.wait(Duration::from_millis(10));
    /// }
    /// assert_eq!(decode.num_committed(&seq)?, tokens.len());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn export(
        &mut self,
        sequence: &Sequence,
        time_to_live: Duration,
    ) -> Result<Export, TransferError> {
        self.manager.export(sequence, time_to_live)
    }

    /// Gives an export's message once it has been copied. See [`TieredManager::poll_export`].
    pub fn poll_export(&mut self, export: &Export) -> Result<Poll<Message>, TransferError> {
        self.between_exchanges(|manager| manager.poll_export(export))
    }

    /// Gives up an export that nobody will fetch.
    pub fn cancel_export(&mut self, export: Export) {
        self.between_exchanges(|manager| manager.cancel_export(export));
    }

    /// Starts a sequence from another cache's export. See [`TieredManager::import`].
    pub fn import(&mut self, message: &[Bytes]) -> Result<(Sequence, Vec<u32>), TransferError> {
        self.between_exchanges_retrying(|manager| manager.import(message))
    }
}
