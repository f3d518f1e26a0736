//! What a recorder of the `metrics` crate sees of the tiers.

#[path = "workers/engine.rs"]
#[allow(dead_code, reason = "the other target uses the rest")]
mod engine;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use infermem_device::Device;
use infermem_kv::Prompt;
use infermem_tier::{Block, BlockPool, Error, HostStore, Key, Medium, Result, Store};
use metrics::{Counter, Gauge, Histogram, KeyName, Metadata, Recorder, SharedString, Unit};

use self::engine::{Engine, PATIENCE, prompt};

/// Each value by its name and labels.
#[derive(Default)]
struct Board(Mutex<BTreeMap<String, Arc<AtomicU64>>>);

impl Board {
    fn register(&self, key: &metrics::Key) -> Arc<AtomicU64> {
        let labels = key.labels().map(|label| format!(" {}={}", label.key(), label.value()));
        let name = key.name().to_owned() + &String::from_iter(labels);
        Arc::clone(self.0.lock().unwrap().entry(name).or_default())
    }

    fn bits(&self, name: &str, labels: &str) -> Option<u64> {
        let values = self.0.lock().unwrap();
        values.get(&format!("infermem_tier_{name} {labels}")).map(|value| value.load(SeqCst))
    }

    fn gauge(&self, name: &str, labels: &str) -> Option<f64> {
        self.bits(name, labels).map(f64::from_bits)
    }
}

impl Recorder for Board {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &metrics::Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.register(key))
    }

    fn register_gauge(&self, key: &metrics::Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.register(key))
    }

    fn register_histogram(&self, _: &metrics::Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

/// An empty store that takes nothing.
#[derive(Debug)]
struct Refusing;

impl Store for Refusing {
    fn medium(&self) -> Medium {
        Medium::Remote
    }

    fn contains(&self, keys: &[Key]) -> Result<Vec<bool>> {
        Ok(vec![false; keys.len()])
    }

    fn get(&self, keys: &[Key], _: &BlockPool) -> Result<Vec<Option<Block>>> {
        Ok(vec![None; keys.len()])
    }

    fn put(&self, _: &[(Key, Block)], _: &mut Vec<Key>) -> Result<()> {
        Err(Error::store("full"))
    }

    fn clear(&self) -> Result<()> {
        Ok(())
    }
}

#[test]
fn a_manager_reports_each_tier_to_the_recorder_that_it_was_built_under() {
    let (board, devices) = (Board::default(), [Device::host()]);
    let stores: [Arc<dyn Store>; 2] = [Arc::new(HostStore::new(3 * 100)), Arc::new(Refusing)];
    let mut engine =
        metrics::with_local_recorder(&board, || Engine::new(&devices, 100, 8, &stores));
    let (host, remote) = ("tier=host index=0", "tier=remote index=1");
    let count = |name, labels| board.bits(&format!("{name}_total"), labels);
    let gauges = |name| [host, remote].map(|labels| board.gauge(name, labels));
    engine.exchange();
    assert_eq!(gauges("used_bytes"), [Some(0.0), None]);

    // The remote store refuses the first prompt and then rests, since the clock stands still. In the
    // host store, the second prompt displaces the first.
    let first = engine.prefill(&prompt(1, 2)).0;
    engine.until(|kv| matches!(kv.tier_stats()[..], [host, remote] if host.saved_blocks == 2 && remote.unsaved_blocks > 0));
    let second = engine.prefill(&prompt(2, 3)).0;
    engine.until(|kv| kv.tier_stats()[0].evicted_blocks > 0 && !kv.is_transferring());
    let counts = ["saved_blocks", "unsaved_blocks", "errors"].map(|name| count(name, remote));
    assert_eq!(counts, [0, 2, 1].map(Some));

    engine.kv.release(second).unwrap();
    engine.kv.evict_idle(8);
    let seq = engine.kv.admit(Prompt::new(&prompt(2, 4))).unwrap();
    assert_eq!(engine.loaded(&seq), 12);
    engine.until(|kv| kv.tier_stats()[0].loaded_blocks > 0 && !kv.is_transferring());
    for (name, wanted) in [
        ("saved_blocks", 5),
        ("saved_bytes", 500),
        ("evicted_blocks", 2),
        ("wanted_blocks", 2 + 3 + 4),
        ("found_blocks", 3),
        ("loaded_blocks", 3),
        ("loaded_bytes", 300),
        ("unreadable_blocks", 0),
        ("errors", 0),
    ] {
        assert_eq!(count(name, host), Some(wanted), "{name}");
    }
    assert_eq!(gauges("used_bytes"), [Some(300.0), None]);
    assert_eq!(gauges("healthy"), [Some(1.0), Some(0.0)]);

    [first, seq].into_iter().for_each(|seq| engine.kv.release(seq).unwrap());
    engine.kv.reset().unwrap();
    engine.now = PATIENCE;
    engine.until(|kv| kv.tier_stats().iter().all(|it| it.is_healthy && it.used_bytes < Some(1)));
    assert_eq!(gauges("used_bytes"), [Some(0.0), None]);
    assert_eq!(gauges("healthy"), [Some(1.0); 2]);
}
