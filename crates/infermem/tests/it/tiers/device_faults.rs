//! Transfers on a device that fails. A failure may stop a test or cost it a hit, so hits are checked
//! with `assert!`, and only bytes and blocks with `assert_eq!`.

use infermem::device::{FaultSite, Faulty};
use infermem::tier::HostStore;
use infermem::{DType, Device, KvCacheBuilder, KvLayout};

use super::rig::*;
use super::store::{Call, HANG, TestStore};
use crate::{backend, device, once, thoroughly};

const SHORT: &[u32] = &[1, 2, 3, 4, 5];

/// One tensor, since the time goes with the square of the driver calls.
fn small() -> KvCacheBuilder {
    builder_on(&[device()], KvLayout::mla(1, 16, DType::F16).with_block_size(BLOCK_SIZE), 2)
}

#[test]
fn a_block_is_saved_and_loaded_whole_or_not_at_all() {
    thoroughly(|| {
        let store = TestStore::disk();
        let mut rig = Rig::new(small().tier(HostStore::new(0)).tier(store));
        rig.run(SHORT);
        let flushed = rig.flush(PATIENCE);
        rig.scribble();
        let hit = rig.hit(SHORT);
        let seq = rig.prefill(&[9; 7]);
        rig.settle();
        rig.check(&seq, &[9; 7]);
        assert!(flushed.is_ok() && hit == 4);
    });
}

#[test]
fn a_sequence_is_swapped_whole_or_not_at_all() {
    thoroughly(|| {
        let mut rig = Rig::new(small().swap_bytes(2 * BLOCK_BYTES));
        let seq = rig.prefill(SHORT);
        let swapped = rig.swap_out(&seq).unwrap();
        rig.release(seq).unwrap();
        rig.assert_at_rest();
        rig.scribble();
        let seq = rig.swap_in(&swapped).unwrap();
        let hit = rig.loaded(&seq, SHORT);
        rig.compute(&seq, SHORT);
        rig.check(&seq, SHORT);
        assert!(hit == 5);
    });
}

#[test]
fn a_sequence_is_handed_off_whole_or_not_at_all() {
    thoroughly(|| {
        let mut rig = Rig::new(small());
        let seq = rig.prefill(SHORT);
        let message = rig.message_of(&seq);
        rig.release(seq).unwrap();
        rig.scribble();
        let (seq, _) = rig.import(&message).unwrap();
        let hit = rig.loaded(&seq, SHORT);
        rig.compute(&seq, SHORT);
        rig.check(&seq, SHORT);
        assert!(hit == 5);
    });
}

#[test]
fn a_load_that_fails_writes_nothing_after_it_has_ended() {
    // Fails the first operation of the load's copy, then the second, until there are no more.
    for n in 0.. {
        let mut hit = 0;
        once(|| {
            let (faulty, store) = (Faulty::new(backend()), store_with(P));
            let mut rig = Rig::new(
                builder_on(&[Device::new(faulty.clone())], layout(), 3).tier(store.clone()),
            );
            store.set(Call::Get, HANG);
            let seq = rig.start_load(P);
            store.await_hang(Call::Get);
            faulty.fail_nth(FaultSite::Any, n);
            store.recover();
            hit = rig.until(|cache| ready(cache.poll_load(&seq).unwrap()));
            faulty.disarm();
            assert!(hit == 8 || (hit, faulty.num_injected()) == (0, 1));
            rig.release(seq).unwrap();
            let seq = rig.prefill(&[9; 11]);
            rig.flush(PATIENCE).unwrap();
            rig.check(&seq, &[9; 11]);
        });
        if hit > 0 {
            return assert!(n > 1);
        }
    }
}
