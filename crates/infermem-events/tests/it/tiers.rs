//! Blocks in lower tiers.

use infermem_events::{KvEvent, Translator};
use infermem_kv::{KvManager, Medium, Prompt};

use crate::{BLOCK_SIZE, compute, save, subscriber::Subscriber};

struct Engine {
    kv: KvManager,
    translator: Translator,
    subscriber: Subscriber,
}

impl Engine {
    /// Its pool holds one prompt.
    fn new(max_offloaded_blocks: usize) -> Self {
        let kv = KvManager::builder(2, BLOCK_SIZE).events(true).num_tiers(1).build().unwrap();
        let translator = Translator::new(&kv).with_max_offloaded_blocks(max_offloaded_blocks);
        Self { kv, translator, subscriber: Subscriber::default() }
    }

    /// Computes two blocks of `token`, and offloads them with two tags from `first_tag`.
    fn offload(&mut self, token: u32, media: &[Medium], first_tag: u64) -> Vec<KvEvent> {
        compute(&mut self.kv, Prompt::new(&[token; 8]));
        save(&mut self.kv, 2, media, |at| first_tag + at as u64);
        self.publish()
    }

    fn drop(&mut self, medium: Medium, tags: &[u64]) {
        self.kv.log_dropped(medium, tags.iter().copied());
        self.publish();
    }

    fn publish(&mut self) -> Vec<KvEvent> {
        let events = self.translator.translate(self.kv.drain_events());
        self.subscriber.apply(events.clone());
        events
    }

    fn counts(&self) -> [usize; 3] {
        ["GPU", "CPU", "STORAGE"].map(|medium| self.subscriber.count(medium))
    }
}

#[test]
fn an_offloaded_block_is_described_in_full_and_outlives_its_entry() {
    let mut engine = Engine::new(100);
    let events = engine.offload(1, &[Medium::Host], 10);
    let [KvEvent::BlockStored(gpu), KvEvent::BlockStored(cpu)] = &events[..] else { panic!() };
    let mut expected = gpu.clone();
    expected.medium = Some("CPU".into());
    assert_eq!(cpu, &expected);

    engine.offload(2, &[], 0);
    engine.drop(Medium::Disk, &[10]);
    assert_eq!(engine.counts(), [2, 2, 0]);
    engine.drop(Medium::Host, &[99, 11, 11]);
    assert!(engine.subscriber.blocks.contains(&("CPU".into(), 0, gpu.block_hashes[0].clone())));
    assert_eq!(engine.counts(), [2, 1, 0]);

    engine.kv.reset().unwrap();
    engine.drop(Medium::Host, &[10]);
    assert_eq!(engine.counts(), [0; 3]);
}

#[test]
fn storage_has_a_block_while_the_disk_or_the_remote_tier_does() {
    let mut engine = Engine::new(100);
    engine.offload(1, &[Medium::Disk, Medium::Remote], 0);
    engine.drop(Medium::Disk, &[0, 1]);
    assert_eq!(engine.counts(), [2, 0, 2]);
    engine.drop(Medium::Remote, &[0, 1]);
    assert_eq!(engine.counts(), [2, 0, 0]);
}

#[test]
fn a_tag_that_is_offloaded_again_stands_for_one_block() {
    let mut engine = Engine::new(100);
    assert_eq!(engine.offload(1, &[Medium::Host; 2], 0).len(), 2);
    engine.offload(2, &[Medium::Host], 0);
    assert_eq!(engine.counts(), [2, 2, 0]);
    engine.drop(Medium::Host, &[0, 1]);
    assert_eq!(engine.counts(), [2, 0, 0]);
}

#[test]
fn a_tier_that_never_drops_loses_its_oldest_blocks_at_the_limit() {
    let mut engine = Engine::new(6);
    for token in 0..20 {
        engine.offload(token, &[Medium::Remote], 2 * u64::from(token));
        assert_eq!(engine.counts(), [2, 0, (2 * token as usize + 2).min(6)]);
    }
    engine.drop(Medium::Remote, &[34, 35, 36, 37, 38, 39]);
    assert_eq!(engine.counts(), [2, 0, 0]);
}
