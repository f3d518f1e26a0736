//! What a flush promises.

use std::time::Duration;

use infermem::tier::{Error, Medium};
use rstest::rstest;

use super::rig::*;
use super::store::{Call, Fault, HANG, TestStore};
use crate::{once, seeded};

#[test]
fn a_flush_stores_more_than_the_staging_memory_holds() {
    seeded(|| {
        let (store, prompt) = (TestStore::disk(), tokens(1, 41));
        let mut rig = Rig::new(builder(16).staging_bytes(1).tier(store.clone()));
        let _running = rig.prefill(&prompt);
        rig.flush(Duration::MAX).unwrap();
        assert_eq!((store.num_durable(), rig.num_transfers()), (10, 0));
        rig.flush(PATIENCE).unwrap();
        assert_eq!(store.count(Call::Put), 10);
        assert_eq!(Rig::over(&store, 16).hit(&prompt), 40);
    });
}

#[rstest]
fn a_failed_flush_names_its_tier_and_can_be_retried(#[values(Call::Put, Call::Flush)] call: Call) {
    once(|| {
        let stores = [Medium::Disk, Medium::Remote, Medium::Disk].map(TestStore::new);
        let mut rig =
            Rig::new(stores.iter().fold(builder(4), |with, store| with.tier(store.clone())));
        stores[1].set(call, Fault::Fail);
        rig.run(P);
        for _ in 0..2 {
            let error = rig.flush(PATIENCE).unwrap_err();
            assert_eq!(
                (error.tier, &*error.to_string()),
                (1, "cannot flush the remote tier: no space left")
            );
        }
        assert_eq!([stores[0].num_durable(), stores[2].num_durable()], [2, 2]);
        stores[1].recover();
        rig.flush(PATIENCE).unwrap();
        assert_eq!(stores[1].num_durable(), 2);
    });
}

#[test]
fn a_tier_that_hangs_does_not_keep_the_others_from_being_flushed() {
    once(|| {
        let (good, stuck) = (TestStore::disk(), TestStore::new(Medium::Remote));
        let mut rig = Rig::new(builder(4).staging_bytes(1).tier(good.clone()).tier(stuck.clone()));
        stuck.set(Call::Put, HANG);
        rig.run(P);
        rig.until(|cache| (good.len() == 2 && cache.num_transfers() == 0).then_some(()));
        good.set(Call::Flush, HANG);
        std::thread::scope(|scope| {
            let flush = scope.spawn(|| rig.flush(2 * PATIENCE));
            good.await_hang(Call::Flush);
            assert_eq!(stuck.len(), 0);
            [&good, &stuck].into_iter().for_each(|store| store.recover());
            flush.join().unwrap().unwrap();
        });
        assert_eq!([good.num_durable(), stuck.num_durable()], [2, 2]);
    });
}

#[test]
fn a_flush_gives_up_at_its_timeout() {
    once(|| {
        let store = TestStore::disk();
        let mut rig = Rig::over(&store, 4);
        store.set(Call::Put, HANG);
        rig.run(P);
        assert!(matches!(rig.flush(Duration::ZERO).unwrap_err().cause, Error::TimedOut(_)));
        store.recover();
        rig.flush(PATIENCE).unwrap();
        assert_eq!(store.num_durable(), 2);
    });
}

#[test]
fn a_sync_that_fails_after_its_flush_gave_up_fails_the_next() {
    once(|| {
        let store = TestStore::disk();
        let mut rig = Rig::over(&store, 4);
        rig.run(P);
        rig.settle();
        store.set(Call::Flush, HANG);
        assert!(matches!(rig.flush(Duration::ZERO).unwrap_err().cause, Error::TimedOut(_)));
        store.set(Call::Flush, Fault::Fail);
        rig.until(|cache| (cache.tier_stats()[0].errors == 1).then_some(()));

        // A disk forgets the blocks of a failed sync, and calls the next one a success.
        store.recover();
        assert!(matches!(rig.flush(PATIENCE).unwrap_err().cause, Error::Store(_)));
        rig.flush(PATIENCE).unwrap();
        assert_eq!(store.count(Call::Put), 4);
    });
}

#[test]
fn blocks_lost_to_a_timeout_of_the_stores_own_are_given_again() {
    once(|| {
        let store = TestStore::disk();
        let mut rig = Rig::over(&store, 4);
        store.set(Call::Put, Fault::TimeOut);
        rig.run(P);
        rig.flush(PATIENCE).unwrap_err();
        store.recover();
        rig.flush(PATIENCE).unwrap();
        assert_eq!(store.num_durable(), 2);
    });
}

#[test]
fn a_tier_that_a_reset_could_not_empty_fails_the_next_flush() {
    once(|| {
        let store = store_with(P);
        let mut rig = Rig::over(&store, 4);
        store.set(Call::Clear, Fault::Fail);
        rig.reset().unwrap();
        assert!(matches!(rig.flush(PATIENCE).unwrap_err().cause, Error::Store(_)));
        rig.flush(PATIENCE).unwrap();
    });
}
