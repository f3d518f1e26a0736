//! What leaves the process has no byte that its sequence did not write, but zeros.

use std::fs;

use infermem::tier::{DiskStore, HostStore};
use infermem::wire::{Decoder, Tensor};
use infermem::{DType, KvCacheBuilder, KvFormat, KvLayout, Layer};
use rstest::rstest;
use serde::Deserialize;

use super::heads::Heads;
use super::rig::*;
use super::store::TestStore;
use crate::{device, once};

/// What tenant A has left everywhere, and what tenant B writes.
const A: u8 = 0xaa;
const B: u8 = 0xbb;

#[derive(Deserialize)]
struct Handoff {
    blocks: Tensor,
}

fn plain(format: KvFormat) -> KvLayout {
    KvLayout::new(2, 2, 4, DType::F16).with_format(format)
}

/// The 52 window layers make five groups of ten, and a group of two whose blocks are mostly padding.
fn five_windows_to_one() -> KvLayout {
    let pattern = [Layer::Window { window_tokens: 64 }; 5].into_iter().chain([Layer::Full]);
    KvLayout::new(62, 2, 4, DType::F16).with_layers(pattern)
}

/// A block of K and V takes 512 bytes, and the smaller of that and a state is padded to the larger.
fn hybrid(state_bytes: usize) -> KvLayout {
    plain(KvFormat::Nhd).with_layers([Layer::Recurrent { state_bytes }, Layer::Full])
}

fn builder_of(layout: KvLayout, num_shards: usize) -> KvCacheBuilder {
    builder_on(&Vec::from_iter((0..num_shards).map(|_| device())), layout, 16).clear_blocks(false)
}

/// A cache of which tenant A has written every block.
fn used(builder: KvCacheBuilder) -> Rig {
    let rig = Rig::dry(builder);
    rig.fill(A);
    rig
}

/// How many bytes are B's, and how many are neither those nor zeros.
fn count(bytes: &[u8]) -> (usize, usize) {
    let num_equal = |value: u8| bytes.iter().filter(|&&byte| byte == value).count();
    (num_equal(B), bytes.len() - num_equal(B) - num_equal(0))
}

#[rstest]
#[case::one_token(plain(KvFormat::Nhd), 1)]
#[case::one_token_of_each_head(plain(KvFormat::Hnd), 1)]
#[case::a_block_and_some(plain(KvFormat::Hnd), 21)]
#[case::a_short_group(five_windows_to_one(), 16)]
#[case::a_small_state(hybrid(80), 16)]
#[case::a_large_state(hybrid(1200), 3)]
fn an_export_has_only_its_own_bytes_and_zeros(
    #[case] layout: KvLayout,
    #[case] num_tokens: u32,
    #[values(1, 2)] num_shards: usize,
) {
    once(|| {
        let mut rig = used(builder_of(layout, num_shards));
        let (seq, num_written) = Heads::of_ink(B).prefill(&mut rig, &tokens(1, num_tokens));
        let Handoff { blocks } = Decoder::new().decode(&rig.message_of(&seq)).unwrap();
        assert_eq!(count(&blocks.to_bytes().unwrap()), (num_written, 0));
    });
}

#[rstest]
fn a_stored_block_has_only_its_own_bytes_and_zeros(
    #[values(five_windows_to_one(), hybrid(80), hybrid(1200))] layout: KvLayout,
    #[values(false, true)] is_under_host: bool,
) {
    once(|| {
        let (store, mut builder) = (TestStore::disk(), builder_of(layout, 2));
        if is_under_host {
            builder = builder.tier(HostStore::new(1 << 20));
        }
        let mut rig = used(builder.tier(store.clone()));
        Heads::of_ink(B).persist(&mut rig, &tokens(1, 17));
        let (num_own, num_foreign) = count(&store.bytes());
        assert!(num_own >= 512 && num_foreign == 0, "{num_own} own, {num_foreign} foreign");

        rig.evict_idle(usize::MAX);
        rig.fill(A);
        assert_eq!(Heads::of_ink(B).hit(&mut rig, &tokens(1, 17)), 16);
    });
}

#[rstest]
fn no_byte_of_an_earlier_tenant_reaches_the_disk(#[values(false, true)] is_reset: bool) {
    once(|| {
        let dir = tempfile::tempdir().unwrap();
        let disk = DiskStore::open(dir.path(), 1 << 20).unwrap();
        let mut rig = used(builder_of(five_windows_to_one(), 1).tier(disk));
        if is_reset {
            rig.reset().unwrap();
        }
        let num_written = Heads::of_ink(B).persist(&mut rig, &tokens(1, 16));

        // Keys and checksums have every byte, but not sixteen in a row.
        let files =
            fs::read_dir(&dir).unwrap().map(|entry| fs::read(entry.unwrap().path()).unwrap());
        let bytes = Vec::from_iter(files.flatten());
        let in_runs = |ink: u8| 16 * bytes.chunks(16).filter(|run| **run == [ink; 16]).count();
        assert_eq!((in_runs(B), in_runs(A)), (num_written, 0));
    });
}
