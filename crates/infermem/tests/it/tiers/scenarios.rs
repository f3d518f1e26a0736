//! Ways in which other engines' tiers have served wrong bytes or lost blocks.

use std::fs;
use std::path::Path;
use std::task::Poll;
use std::time::Duration;

use infermem::tier::{DiskStore, HostStore};
use infermem::{DType, KvError, KvFormat, TransferError};

use super::rig::*;
use super::store::{Call, HANG, TestStore};
use crate::{device, seeded};

fn disk(dir: &Path) -> DiskStore {
    DiskStore::open(dir, 1 << 20).unwrap()
}

#[test]
fn a_salt_still_counts_in_a_lower_tier() {
    seeded(|| {
        let mut rig = Rig::new(builder(4).tier(HostStore::new(16 * BLOCK_BYTES)));
        rig.salt = b"tenant A";
        rig.persist(P);
        rig.scribble();
        assert_eq!(rig.block_counts().free, 4);
        rig.salt = b"tenant B";
        assert_eq!(rig.hit(P), 0);
        rig.salt = b"tenant A";
        assert_eq!(rig.hit(P), 8);
    });
}

#[test]
fn other_weights_and_layouts_miss_what_was_persisted() {
    seeded(|| {
        let dir = tempfile::tempdir().unwrap();
        Rig::new(builder(4).tier(disk(dir.path()))).persist(P);
        let of = |layout| builder_on(&[device()], layout, 8);
        for (builder, hit) in [
            (builder(4).fingerprint(b"other weights"), 0),
            (of(layout().with_dtype(DType::BF16)), 0),
            (of(layout().with_format(KvFormat::Hnd)), 0),
            (of(layout().with_layers(WINDOW)), 0),
            (builder_on(&[device(), device()], layout(), 4), 0),
            (builder(8), 8),
        ] {
            assert_eq!(Rig::new(builder.tier(disk(dir.path()))).hit(P), hit);
        }
    });
}

#[test]
fn an_offload_waits_for_the_write_and_holds_its_blocks_until_it_ends() {
    seeded(|| {
        let store = TestStore::disk();
        let mut rig = Rig::over(&store, 2);
        let seq = rig.ask(&P[..8]);
        rig.loaded(&seq, P);
        let hold = rig.main_stream().hold().unwrap();
        rig.compute(&seq, &P[..8]);
        rig.pass(Duration::ZERO);
        rig.release(seq).unwrap();

        let next = rig.ask(&[0]);
        rig.pass(10 * TIMEOUT);
        assert!(matches!(rig.reserve(&next, 1), Err(KvError::OutOfBlocks { .. })));
        assert_eq!((rig.num_available_blocks(), store.len()), (0, 0));
        drop(hold);
        rig.compute(&next, &[0; 7]);
        rig.flush(PATIENCE).unwrap();
        assert_eq!(Rig::over(&store, 4).hit(P), 8);
    });
}

#[test]
fn a_damaged_block_ends_the_hit_and_is_stored_again() {
    seeded(|| {
        let prompt = tokens(1, 13);
        let store = store_with(&prompt);
        store.damage(1);
        let mut rig = Rig::over(&store, 4);
        let seq = rig.ask(&prompt);
        assert_eq!(rig.loaded(&seq, &prompt), 4);
        assert_eq!((rig.block_counts().free, rig.tier_stats()[0].unreadable_blocks), (3, 1));
        rig.compute(&seq, &prompt);
        rig.flush(PATIENCE).unwrap();
        assert_eq!(Rig::over(&store, 4).hit(&prompt), 12);
    });
}

#[test]
fn a_byte_flipped_on_disk_ends_the_hit() {
    seeded(|| {
        let (dir, prompt) = (tempfile::tempdir().unwrap(), tokens(1, 13));
        let mut rig = Rig::new(builder(4).tier(disk(dir.path())));
        let seq = rig.prefill(&prompt);
        rig.flush(PATIENCE).unwrap();
        let (keys, mut second) = (&rig.tensors(0, 0)[0], [0u8; 32]);
        let offset = rig.block_table(&seq, 0).unwrap()[1].index() * keys.block_stride_bytes();
        rig.main_stream().download(&keys.buffer().slice(offset..).unwrap(), &mut second).unwrap();
        drop(rig);

        for path in fs::read_dir(&dir).unwrap().map(|entry| entry.unwrap().path()) {
            let mut bytes = fs::read(&path).unwrap();
            if let Some(at) = bytes.windows(second.len()).position(|bytes| bytes == second) {
                bytes[at] ^= 1;
                fs::write(path, bytes).unwrap();
            }
        }
        assert_eq!(Rig::new(builder(4).tier(disk(dir.path()))).hit(&prompt), 4);
    });
}

#[test]
fn an_abort_keeps_the_blocks_that_a_copy_may_write() {
    seeded(|| {
        let prompt = tokens(1, 13);
        let mut rig = Rig::new(builder(4).tier(HostStore::new(16 * BLOCK_BYTES)));
        rig.persist(&prompt);
        rig.scribble();
        let hold = rig.main_stream().hold().unwrap();
        let seq = rig.start_load(&prompt);
        rig.release(seq).unwrap();
        assert_eq!(rig.num_available_blocks(), 1);
        drop(hold);
        rig.assert_at_rest();
        rig.scribble();
        assert_eq!(rig.hit(&prompt), 12);
    });
}

#[test]
fn an_abort_frees_the_blocks_of_a_load_that_waits_for_its_store() {
    seeded(|| {
        let (prompt, other) = (tokens(1, 13), tokens(50, 16));
        let store = store_with(&prompt);
        store.set(Call::Get, HANG);
        let mut rig = Rig::over(&store, 4);
        let seq = rig.start_load(&prompt);
        store.await_hang(Call::Get);
        assert_eq!(rig.num_available_blocks(), 1);
        rig.release(seq).unwrap();
        rig.pass(Duration::ZERO);
        assert_eq!(rig.num_available_blocks(), 4);

        // The read ends only once the blocks have a new owner.
        let seq = rig.prefill(&other);
        store.recover();
        rig.check(&seq, &other);
        rig.flush(PATIENCE).unwrap();
        rig.check(&seq, &other);
        assert_eq!(rig.tier_stats()[0].loaded_blocks, 0);
    });
}

#[test]
fn a_load_of_no_blocks_completes_once() {
    seeded(|| {
        let mut rig = Rig::over(&TestStore::disk(), 4);
        let seq = rig.ask(P);
        assert_eq!(rig.loaded(&seq, P), 0);
        rig.compute(&seq, &P[..3]);
        rig.settle();
        assert_eq!((rig.poll_load(&seq), rig.num_transfers()), (Ok(Poll::Ready(3)), 0));
    });
}

#[test]
fn an_expired_export_is_an_error() {
    for is_copying in [false, true] {
        seeded(|| {
            let mut rig = Rig::new(builder(3));
            let seq = rig.prefill(P);
            let export = rig.export(&seq, TIMEOUT).unwrap();
            rig.release(seq).unwrap();
            let hold = rig.main_stream().hold().unwrap();
            assert!(!is_copying || rig.poll_export(&export).unwrap().is_pending());
            rig.pass(TIMEOUT / 2);
            assert_eq!(rig.num_available_blocks(), 0);
            rig.pass(TIMEOUT / 2);
            drop(hold);
            rig.assert_at_rest();
            rig.scribble();
            assert!(matches!(rig.poll_export(&export), Err(TransferError::Expired)));
        });
    }
}

#[test]
fn a_reset_misses_everywhere_or_says_what_is_in_use() {
    seeded(|| {
        let store = TestStore::disk();
        let mut rig =
            Rig::new(builder(8).tier(HostStore::new(16 * BLOCK_BYTES)).tier(store.clone()));
        rig.persist(P);
        // A write that is still queued must not bring anything back.
        store.set(Call::Put, HANG);
        let seq = rig.prefill(&tokens(50, 9));
        let hold = rig.main_stream().hold().unwrap();
        rig.pass(Duration::ZERO);
        assert!(matches!(
            rig.reset(),
            Err(KvError::InUse { num_sequences: 1, num_transfers: 1, .. })
        ));
        drop(hold);
        rig.release(seq).unwrap();
        rig.settle();

        rig.reset().unwrap();
        assert_eq!(rig.hit(P), 0);
        store.recover();
        rig.flush(PATIENCE).unwrap();
        assert_eq!((rig.hit(&tokens(50, 9)), store.len()), (0, 0));
        rig.persist(P);
        assert_eq!(Rig::over(&store, 4).hit(P), 0, "the old fingerprint is no longer used");
    });
}

#[test]
fn a_reset_to_a_fingerprint_finds_only_its_blocks() {
    seeded(|| {
        let mut rig = Rig::new(builder(4).tier(HostStore::new(16 * BLOCK_BYTES)));
        rig.persist(P);
        rig.reset_to(b"other weights").unwrap();
        assert_eq!(rig.hit(P), 0);
        rig.reset_to(b"weights").unwrap();
        assert_eq!(rig.hit(P), 8);
    });
}
