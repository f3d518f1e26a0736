//! Files that were cut short or changed. `Samples::served` fails a test on any wrong byte.

use std::io::ErrorKind;

use super::memory::{Call, Memory};
use crate::conformance::Samples;
use crate::disk::format::FileName;
use crate::{Result, Store};

const BUDGET_BYTES: u64 = 1 << 20;

fn file_of(block_bytes: usize, num_blocks: usize) -> (FileName, Vec<u8>) {
    let folder = Memory::default();
    Samples::new(block_bytes).put(&folder.store(BUDGET_BYTES).unwrap(), 0..num_blocks).unwrap();
    let (name, bytes) = folder.files().pop_first().unwrap();
    (FileName::parse(&name).unwrap(), bytes)
}

#[test]
fn a_file_cut_at_any_length_keeps_its_whole_blocks() -> Result<()> {
    let (samples, (name, bytes)) = (Samples::new(40), file_of(40, 3));
    for len_bytes in 0..=bytes.len() {
        let store = Memory::of([(name.to_string(), bytes[..len_bytes].to_vec())]).store(1 << 20)?;
        let whole = 0..len_bytes.saturating_sub(4096) / 40;
        assert_eq!(samples.served(&store, 0..3)?, Vec::from_iter(whole), "{len_bytes}");
        if len_bytes % 37 == 0 {
            samples.put(&store, 0..3)?;
            assert_eq!(samples.served(&store, 0..3)?, [0, 1, 2]);
        }
    }
    Ok(())
}

#[test]
fn a_cut_in_a_later_group_keeps_the_earlier() -> Result<()> {
    let (samples, (name, bytes)) = (Samples::new(40), file_of(40, 66));
    let second = 4096 + 63 * 40;
    for len_bytes in (second..=bytes.len()).rev().step_by(59) {
        let store = Memory::of([(name.to_string(), bytes[..len_bytes].to_vec())]).store(1 << 20)?;
        let whole = 0..63 + len_bytes.saturating_sub(second + 4096) / 40;
        assert_eq!(samples.served(&store, 0..66)?, Vec::from_iter(whole), "{len_bytes}");
    }
    Ok(())
}

#[test]
fn a_flipped_bit_costs_just_the_block_that_it_belongs_to() -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(1);
    // Every byte that matters in a small file, and a sample of a file of two groups.
    let everywhere = Vec::from_iter((0..5 * 64).chain(4096..4096 + 3 * 40));
    let sampled = Vec::from_iter((0..80).map(|_| rng.usize(..2 * 4096 + 66 * 40)));
    for (num_blocks, offsets) in [(3, everywhere), (66, sampled)] {
        let (samples, (name, bytes)) = (Samples::new(40), file_of(40, num_blocks));
        for offset in offsets {
            let mut bytes = bytes.clone();
            bytes[offset] ^= 1 << rng.u8(..8);
            let is_in = |start: u64, len: u64| (start..start + len).contains(&(offset as u64));
            let is_spared = |&slot: &usize| {
                !is_in(name.entry_offset(slot), 64) && !is_in(name.block_offset(slot), 40)
            };
            let store = Memory::of([(name.to_string(), bytes)]).store(BUDGET_BYTES)?;
            let spared = Vec::from_iter((0..num_blocks).filter(is_spared));
            assert_eq!(samples.served(&store, 0..num_blocks)?, spared, "{offset}");
        }
    }
    Ok(())
}

#[test]
fn a_lost_table_hides_only_its_own_group() -> Result<()> {
    let (samples, (name, mut bytes)) = (Samples::new(40), file_of(40, 66));
    bytes[..4096].fill(0xff);
    let store = Memory::of([(name.to_string(), bytes)]).store(BUDGET_BYTES)?;
    assert_eq!(samples.served(&store, 0..66)?, [63, 64, 65]);
    Ok(())
}

#[test]
fn a_put_replaces_a_damaged_block_whether_or_not_it_was_read() -> Result<()> {
    let (samples, (name, mut bytes)) = (Samples::new(40), file_of(40, 3));
    bytes[4096..4096 + 80].fill(0);
    let folder = Memory::of([(name.to_string(), bytes)]);
    let store = folder.store(BUDGET_BYTES)?;
    assert_eq!(samples.served(&store, [0])?, []);
    assert_eq!(store.contains(&samples.keys([0]))?, [false]);
    samples.put(&store, 0..3)?;
    assert_eq!(samples.served(&folder.store(BUDGET_BYTES)?, 0..3)?, [0, 1, 2]);
    Ok(())
}

#[test]
fn an_unreadable_block_is_an_error_once() -> Result<()> {
    let (samples, folder) = (Samples::new(40), Memory::default());
    let store = folder.store(BUDGET_BYTES)?;
    samples.put(&store, 0..3)?;
    folder.on_call(|call| match call {
        Call::Read { .. } => Err(ErrorKind::Other.into()),
        _ => Ok(()),
    });
    assert!(samples.served(&store, 0..3).unwrap_err().to_string().starts_with("cannot read"));
    folder.on_call(|_| Ok(()));
    assert_eq!(samples.served(&store, 0..3)?, [1, 2]);
    Ok(())
}

#[test]
fn a_size_that_a_file_claims_is_not_believed() -> Result<()> {
    for block_bytes in [0, 1 << 30, (1 << 30) + 1, u64::MAX] {
        let name = FileName { block_bytes, number: u64::MAX };
        let store = Memory::of([(name.to_string(), name.header().repeat(100))]).store(u64::MAX)?;
        assert_eq!(store.used_bytes(), Some(0));
    }
    Ok(())
}

#[test]
fn an_unknown_format_is_refused_before_anything_changes() {
    let (name, ours) = file_of(40, 3);
    let mut header = name.header();
    header[8] = 2;
    let check = twox_hash::XxHash3_128::oneshot(&header[..56]).to_le_bytes();
    header[56..].copy_from_slice(&check[..8]);
    let folder = Memory::of([(name.to_string(), ours), ("new.kv".to_owned(), header.to_vec())]);
    let before = folder.files();
    // With no budget, it would otherwise delete the first file.
    let error = folder.store(0).unwrap_err().to_string();
    assert!(error.contains("new.kv\" is of format 2"), "{error}");
    assert_eq!(folder.files(), before);
}
