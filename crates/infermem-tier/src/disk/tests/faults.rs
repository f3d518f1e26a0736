//! Failed calls, full disks and losses of power.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use fastrand::Rng;

use super::memory::{Call, Memory};
use crate::conformance::Samples;
use crate::{DiskStore, Key, Result, Store, lock};

const BUDGET_BYTES: u64 = 2 * 4096 + 4000;
const SIZES: [usize; 2] = [600, 900];
const NUM_BLOCKS: usize = 16;

type Keys = BTreeSet<Key>;

/// Grows a file, reuses its slots, and has a second size shrink it and then push it out. Gives how
/// many calls failed. `after` gets the keys that a flush has vouched for, and that are not evicted.
fn work(store: &DiskStore, mut after: impl FnMut(&Keys)) -> usize {
    let [small, large] = SIZES.map(Samples::new);
    let (mut put, mut flushed, mut num_errors) = (Keys::new(), Keys::new(), 0);
    let steps = [(small, 0..9), (small, 9..16), (large, 0..2), (large, 2..5), (large, 5..12)];
    for (samples, numbers) in steps {
        let mut evicted = Vec::new();
        match store.put(&samples.blocks(numbers.clone()).unwrap(), &mut evicted) {
            Ok(()) => put.extend(samples.keys(numbers.clone())),
            Err(_) => num_errors += 1,
        }
        put.retain(|key| !evicted.contains(key));
        flushed.retain(|key| !evicted.contains(key));
        after(&flushed);
        store.contains(&samples.keys([numbers.start])).unwrap();
        match store.flush() {
            Ok(()) => flushed.append(&mut put),
            Err(_) => (put, num_errors) = (Keys::new(), num_errors + 1),
        }
        after(&flushed);
    }
    num_errors
}

/// What a new process gets from the folder. A wrong byte fails the test.
fn served(folder: &Memory) -> Keys {
    let store = folder.store(BUDGET_BYTES).unwrap();
    let of_size = |samples: Samples| samples.keys(samples.served(&store, 0..NUM_BLOCKS).unwrap());
    SIZES.map(Samples::new).into_iter().flat_map(of_size).collect()
}

/// Fails the call with this index among those that change something, and gives them all.
fn fail_call(folder: &Memory, index: usize) -> Arc<Mutex<Vec<Call>>> {
    let calls = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&calls);
    folder.on_call(move |call| {
        if matches!(call, Call::Read { .. }) {
            return Ok(());
        }
        let mut log = lock(&log);
        log.push(call);
        if log.len() - 1 == index { Err(ErrorKind::StorageFull.into()) } else { Ok(()) }
    });
    calls
}

#[test]
fn each_failed_call_is_reported_and_loses_nothing_flushed() -> Result<()> {
    let (mut rng, samples) = (Rng::with_seed(1), Samples::new(SIZES[0]));
    for index in 0.. {
        let folder = Memory::default();
        let store = folder.store(BUDGET_BYTES)?;
        let calls = fail_call(&folder, index);
        let mut checks_left = 3;
        let num_errors = work(&store, |flushed| {
            if lock(&calls).len() > index && checks_left > 0 {
                checks_left -= 1;
                let served = served(&folder.after_power_loss(&mut rng));
                assert!(served.is_superset(flushed), "call {index}");
            }
        });
        let calls = lock(&calls).clone();
        if calls.len() <= index {
            use Call::*;
            let kinds = [Create, Write, Truncate, Sync, SyncFolder, Remove];
            assert!(kinds.iter().all(|kind| calls.contains(kind)), "{calls:?}");
            assert_eq!(num_errors, 0);
            break;
        }
        assert!(num_errors > 0, "call {index}, {:?}, failed in silence", calls[index]);
        samples.put(&store, 0..3)?;
        store.flush()?;
        let served = served(&folder.after_power_loss(&mut rng));
        assert!(samples.keys(0..3).iter().all(|key| served.contains(key)), "call {index}");
        assert!(folder.peak_bytes() <= BUDGET_BYTES, "call {index}");
    }
    Ok(())
}

#[test]
fn a_loss_of_power_before_any_call_loses_nothing_flushed() -> Result<()> {
    let (folder, images) = (Memory::default(), Arc::new(Mutex::new(Vec::new())));
    let store = folder.store(BUDGET_BYTES)?;
    let (source, sink, rng) = (folder.clone(), Arc::clone(&images), Mutex::new(Rng::with_seed(2)));
    folder.on_call(move |_| {
        lock(&sink).extend([(); 3].map(|()| source.after_power_loss(&mut lock(&rng))));
        Ok(())
    });
    let (mut before, mut num_checked) = (Keys::new(), 0);
    let num_errors = work(&store, |flushed| {
        let kept = &before & flushed;
        for image in lock(&images).drain(..) {
            assert!(served(&image).is_superset(&kept));
            num_checked += kept.len();
        }
        before = flushed.clone();
    });
    folder.on_call(|_| Ok(()));
    assert!(num_errors == 0 && num_checked > 500, "{num_checked}");
    Ok(())
}

#[test]
fn a_full_disk_costs_only_new_blocks_until_it_has_room() -> Result<()> {
    let samples = Samples::new(600);
    for capacity_bytes in (0..4096 + 4 * 600).step_by(61) {
        let folder = Memory::default();
        let store = folder.store(BUDGET_BYTES)?;
        folder.set_capacity(Some(capacity_bytes));
        let error = samples.put(&store, 0..4).unwrap_err().to_string();
        assert!(error.starts_with("cannot write") && error.contains("storage"), "{error}");
        store.flush()?;
        let num_fitting = capacity_bytes.saturating_sub(4096) / 600;
        assert_eq!(samples.served(&store, 0..4)?, Vec::from_iter(0..num_fitting));

        folder.set_capacity(None);
        samples.put(&store, 0..4)?;
        assert_eq!(served(&folder), Keys::from_iter(samples.keys(0..4)));
        assert_eq!(folder.peak_bytes(), 4096 + 4 * 600);
    }
    Ok(())
}

#[test]
fn blocks_whose_sync_failed_are_forgotten_and_written_anew() -> Result<()> {
    let (folder, samples) = (Memory::default(), Samples::new(600));
    let store = folder.store(BUDGET_BYTES)?;
    samples.put(&store, 0..2)?;
    store.flush()?;
    samples.put(&store, 2..4)?;
    fail_call(&folder, 0);
    assert!(store.flush().unwrap_err().to_string().starts_with("cannot sync"));
    assert_eq!(store.contains(&samples.keys(0..4))?, [true, true, false, false]);
    assert_eq!(served(&Memory::of(folder.files())), Keys::from_iter(samples.keys(0..2)));
    assert_eq!(samples.put(&store, [2])?, samples.keys([3]));
    store.flush()?;
    let served = served(&folder.after_power_loss(&mut Rng::with_seed(3)));
    assert_eq!(served, Keys::from_iter(samples.keys(0..3)));
    Ok(())
}

#[test]
fn a_flush_answers_for_what_a_killed_writer_left_unsynced() -> Result<()> {
    let (folder, samples) = (Memory::default(), Samples::new(600));
    samples.put(&folder.store(BUDGET_BYTES)?, 0..8)?;
    folder.store(BUDGET_BYTES)?.flush()?;
    assert_eq!(served(&folder.after_power_loss(&mut Rng::with_seed(4))).len(), 8);
    Ok(())
}

#[test]
fn each_failed_call_while_opening_is_an_error_that_a_retry_gets_past() -> Result<()> {
    let [small, large] = SIZES.map(Samples::new);
    let source = Memory::default();
    small.put(&source.store(1 << 20)?, 0..NUM_BLOCKS * 2)?;
    large.put(&source.store(1 << 20)?, 0..1)?;
    for (index, call) in [Call::Truncate, Call::Remove, Call::SyncFolder].into_iter().enumerate() {
        let folder = Memory::of(source.files());
        let calls = fail_call(&folder, index);
        assert!(folder.store(BUDGET_BYTES).is_err());
        assert_eq!(lock(&calls)[index], call);
        assert!(!served(&folder).is_empty());
    }
    Ok(())
}

#[test]
fn a_second_put_writes_nothing_and_opening_reads_only_tables() -> Result<()> {
    let (folder, samples) = (Memory::default(), Samples::new(5000));
    samples.put(&folder.store(1 << 20)?, 0..130)?;
    let read_bytes = Arc::new(AtomicUsize::new(0));
    let count = Arc::clone(&read_bytes);
    folder.on_call(move |call| {
        match call {
            Call::Read { len_bytes } => _ = count.fetch_add(len_bytes, SeqCst),
            other => assert_eq!(other, Call::SyncFolder),
        }
        Ok(())
    });
    let store = folder.store(1 << 20)?;
    // Three tables, and the first again for each check of whose file it is.
    assert!(read_bytes.load(SeqCst) < 6 * 4096);
    samples.put(&store, (0..130).chain(0..130)).map(drop)
}
