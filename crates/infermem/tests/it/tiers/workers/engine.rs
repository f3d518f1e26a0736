//! The scheduler, which knows its ranks only by their messages.

use std::sync::Arc;
use std::time::{Duration, Instant};

use infermem::kv::BlockCopy;
use infermem::tier::{Medium, TierConfig, TierStats, TieredManager};
use infermem::wire::Message;
use infermem::{DType, FlushError, KvError, KvLayout, Metadata, Prompt, Sequence};

use super::rank::{Batch, NUM_BLOCKS, NUM_RANKS, Order, Rank, decode, encode};
use super::rig::{BLOCK_BYTES, BLOCK_SIZE, PATIENCE, ready};
use super::store::TestStore;

/// Each rank's. They may be one.
pub type Stores = [Arc<TestStore>; NUM_RANKS];

/// A block takes [`BLOCK_BYTES`] on each of two ranks.
pub fn four_heads() -> KvLayout {
    KvLayout::new(2, 4, 2, DType::F16).with_block_size(BLOCK_SIZE)
}

/// With a disk and swap space, but no host memory.
pub fn config(layout: &KvLayout) -> TierConfig {
    let config = TierConfig::new(layout.sharding(NUM_RANKS).unwrap()).fingerprint(b"weights");
    config.store(Medium::Disk).staging_bytes(8 * BLOCK_BYTES).swap_bytes(16 * BLOCK_BYTES)
}

pub fn manager(config: &TierConfig) -> TieredManager {
    let kv = config.manager(NUM_BLOCKS).unwrap().events(true).build().unwrap();
    TieredManager::new(kv, config).unwrap()
}

pub fn empty_stores() -> Stores {
    [(); NUM_RANKS].map(|()| TestStore::disk())
}

/// Stores that another engine has saved `tokens` to.
pub fn stores_with(tokens: &[u32]) -> Stores {
    let mut engine = Engine::over(&empty_stores());
    engine.persist(tokens);
    engine.stores.clone()
}

pub struct Engine {
    pub kv: TieredManager,
    pub ranks: [Rank; NUM_RANKS],
    pub stores: Stores,
    /// Every order so far, and the reports that each exchange brought.
    pub sent: Vec<Message>,
    pub received: Vec<Vec<Message>>,
    /// Another run's reports. With them, the ranks are told nothing.
    pub replayed: Option<std::vec::IntoIter<Vec<Message>>>,
    layout: KvLayout,
    config: TierConfig,
    now: Duration,
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.stores.iter().for_each(|store| store.recover());
    }
}

impl Engine {
    /// Starts the scheduler anew with this id, before its first plan.
    pub fn set_id(&mut self, id: u64) {
        self.kv = manager(&self.config).with_id(id);
    }

    pub fn new(layout: KvLayout, config: TierConfig, stores: &Stores) -> Self {
        Self {
            kv: manager(&config),
            ranks: std::array::from_fn(|rank| Rank::new(rank, &layout, &config, &stores[rank])),
            stores: stores.clone(),
            sent: Vec::new(),
            received: Vec::new(),
            replayed: None,
            layout,
            config,
            now: Duration::ZERO,
        }
    }

    pub fn over(stores: &Stores) -> Self {
        Self::new(four_heads(), config(&four_heads()), stores)
    }

    /// With host memory as large as the device's, and stores that have nothing.
    pub fn with_host() -> Self {
        let config = config(&four_heads()).host_bytes(NUM_BLOCKS * BLOCK_BYTES);
        Self::new(four_heads(), config, &empty_stores())
    }

    /// Gives a rank new memory and a new worker, without a word to the manager. Gives the reports that
    /// the old one had yet to deliver.
    pub fn respawn(&mut self, rank: usize) -> Vec<Message> {
        let new = Rank::new(rank, &self.layout, &self.config, &self.stores[rank]);
        let mut old = std::mem::replace(&mut self.ranks[rank], new);
        old.outbox.push(encode(&old.worker.poll()));
        old.outbox
    }

    /// As [`respawn`](Self::respawn), and tells the manager.
    pub fn kill(&mut self, rank: usize) -> Vec<Message> {
        let stale = self.respawn(rank);
        self.kv.replace_worker(rank).unwrap();
        stale
    }

    pub fn stats(&self) -> TierStats {
        self.kv.tier_stats()[0]
    }

    pub fn num_held(&self) -> usize {
        self.kv.block_counts().held
    }

    fn send(&mut self, order: &Order) {
        let message = encode(order);
        if self.replayed.is_none() {
            self.ranks.iter_mut().for_each(|rank| rank.inbox.push_back(message.clone()));
        }
        self.sent.push(message);
    }

    /// Sends a plan, and takes in the reports that have come.
    pub fn exchange(&mut self) {
        self.kv.advance(self.now);
        let plan = self.kv.take_transfers();
        self.send(&Order::Plan(plan));
        let reports = match &mut self.replayed {
            Some(replayed) => replayed.next().expect("the first run had no more exchanges"),
            None => self.ranks.iter_mut().flat_map(Rank::run).collect(),
        };
        self.kv.finish_transfers(reports.iter().map(decode)).unwrap();
        self.received.push(reports);
    }

    /// Lets the manager notice who is not answering, and look again after `time`.
    pub fn pass(&mut self, time: Duration) {
        (0..2).for_each(|_| self.exchange());
        self.now += time;
        self.exchange();
    }

    /// The loop of an engine with nothing to compute. The clock stands still.
    pub fn until<T>(&mut self, mut poll: impl FnMut(&mut Self) -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            self.exchange();
            if let Some(outcome) = poll(self) {
                return outcome;
            }
            assert!(start.elapsed() < PATIENCE, "it never came to that");
            for rank in self.ranks.iter().filter(|_| self.replayed.is_none()) {
                rank.worker.wait(Duration::from_micros(200));
            }
        }
    }

    pub fn wait_for(&mut self, is_over: impl Fn(&Self) -> bool) {
        self.until(|engine| is_over(engine).then_some(()));
    }

    pub fn settle(&mut self) {
        self.wait_for(|it| !it.kv.is_transferring());
    }

    /// Checks that nothing is held once the transfers have ended.
    pub fn assert_at_rest(&mut self) {
        self.settle();
        assert_eq!((self.num_held(), self.kv.num_transfers()), (0, 0));
    }

    /// Ends the only sequence, and checks that nothing stays held.
    pub fn release_last(&mut self, seq: Sequence) {
        self.kv.release(seq).unwrap();
        self.assert_at_rest();
    }

    pub fn flush(&mut self) -> Result<(), FlushError> {
        self.kv.start_flush();
        self.wait_for(|it| !it.kv.is_flushing());
        self.kv.finish_flush(PATIENCE)
    }

    pub fn ask(&mut self, tokens: &[u32]) -> Sequence {
        self.kv.admit(Prompt::new(tokens)).unwrap()
    }

    /// Admits a prompt, and polls it until its load has taken blocks. No rank has heard of the load yet.
    pub fn plan_load(&mut self, tokens: &[u32]) -> Sequence {
        let (seq, num_held) = (self.ask(tokens), self.num_held());
        self.until(|it| {
            assert!(it.kv.poll_load(&seq).unwrap().is_pending());
            (it.num_held() > num_held).then_some(())
        });
        seq
    }

    /// Waits for a sequence, has the ranks check the bytes that it gets, and tells how many tokens that is.
    pub fn loaded(&mut self, seq: &Sequence, tokens: &[u32]) -> usize {
        let hit = self.until(|it| match it.kv.poll_load(seq) {
            Err(error) if error.is_retryable() && it.kv.num_transfers() > 0 => None,
            outcome => ready(outcome.unwrap()),
        });
        self.check(seq, tokens);
        hit
    }

    /// Has the ranks check every byte that the sequence's next step would read.
    pub fn check(&mut self, seq: &Sequence, tokens: &[u32]) {
        let (start, copies) =
            (self.kv.num_committed(seq).unwrap(), self.kv.pending_copies().to_vec());
        self.launch(seq, &tokens[..start], start, &copies);
    }

    /// Computes the rest of `tokens` in one step, which first checks the others.
    pub fn compute(&mut self, seq: &Sequence, tokens: &[u32]) -> Result<(), KvError> {
        let start = self.kv.num_committed(seq)?;
        self.kv.reserve(seq, tokens.len() - start)?;
        let mut metadata = Vec::from_iter(self.kv.groups().iter().map(|_| Metadata::new()));
        let copies = self.kv.prepare([seq], &mut metadata)?.copies.to_vec();
        self.launch(seq, tokens, start, &copies);
        self.kv.commit(seq, &tokens[start..])
    }

    fn launch(&mut self, seq: &Sequence, tokens: &[u32], start: usize, copies: &[BlockCopy]) {
        let table =
            |group| self.kv.block_table(seq, group).unwrap().iter().map(|id| id.index()).collect();
        let tables = (0..self.kv.groups().len()).map(table).collect();
        let copies = copies.iter().map(|it| (it.source.index(), it.destination.index())).collect();
        self.send(&Order::Batch(Batch { copies, tokens: tokens.to_vec(), start, tables }));
        // A rank that keeps up runs it at once. Its reports wait for the next exchange.
        for rank in &mut self.ranks {
            let mut reports = rank.run();
            rank.outbox.append(&mut reports);
        }
    }

    /// Gives a prompt's sequence, computed to its end, and the hit that it got.
    pub fn prefill(&mut self, tokens: &[u32]) -> (Sequence, usize) {
        let seq = self.ask(tokens);
        let hit = self.loaded(&seq, tokens);
        self.compute(&seq, tokens).unwrap();
        (seq, hit)
    }

    /// Serves a prompt, and tells the hit that it got.
    pub fn run(&mut self, tokens: &[u32]) -> usize {
        let (seq, hit) = self.prefill(tokens);
        self.kv.release(seq).unwrap();
        hit
    }

    pub fn persist(&mut self, tokens: &[u32]) {
        self.run(tokens);
        self.flush().unwrap();
    }

    /// Overwrites every block that nobody holds, and leaves them free. The layout must have one group.
    pub fn scribble(&mut self) {
        let (seq, zeros) = (self.ask(&[0]), vec![0; self.kv.num_available_blocks() * BLOCK_SIZE]);
        self.kv.cancel_load(&seq).unwrap();
        self.kv.reserve(&seq, zeros.len()).unwrap();
        self.launch(&seq, &zeros, 0, &[]);
        self.kv.release(seq).unwrap();
    }
}
