use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use infermem_tier::conformance::{self, Samples};
use infermem_tier::{DiskError, DiskStore, Result, Store};
use rstest::rstest;
use tempfile::tempdir;

const ROOMY_BYTES: u64 = 1 << 20;

pub(crate) fn len_bytes(dir: &Path) -> u64 {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().metadata().unwrap().len()).sum()
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[test]
fn it_conforms() {
    let (root, mut names) = (tempdir().unwrap(), 0..);
    let mut new_store = |budget_bytes: usize| {
        let dir = root.path().join(names.next().unwrap().to_string());
        DiskStore::open(dir, budget_bytes as u64).unwrap()
    };
    conformance::run(&mut new_store);
    conformance::run_eviction_order(new_store);
}

#[test]
fn many_blocks_and_restarts_make_one_private_file() -> Result<()> {
    let (root, samples) = (tempdir().unwrap(), Samples::new(100));
    let dir = root.path().join("new/store");
    let file = dir.join("blocks-100-0.kv");
    for first in [0, 100, 200] {
        samples.put(&DiskStore::open(&dir, ROOMY_BYTES)?, first..first + 100)?;
        assert_eq!([dir.parent().unwrap(), &dir, &file].map(mode), [0o700, 0o700, 0o600]);
        fs::set_permissions(&file, fs::Permissions::from_mode(0o644)).unwrap();
    }
    assert_eq!(samples.served(&DiskStore::open(&dir, ROOMY_BYTES)?, 0..300)?.len(), 300);
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
    Ok(())
}

#[test]
fn a_second_store_is_refused_until_the_first_is_dropped() -> Result<()> {
    let dir = tempdir().unwrap();
    let first = DiskStore::open(&dir, ROOMY_BYTES)?;
    let error = DiskStore::open(&dir, ROOMY_BYTES).unwrap_err();
    assert!(matches!(&error, DiskError::InUse { dir: named, .. } if named == dir.path()));
    drop(first);
    DiskStore::open(&dir, ROOMY_BYTES)?.flush()
}

#[test]
fn a_path_that_is_a_file_is_an_error_that_names_it() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let error = DiskStore::open(&file, ROOMY_BYTES).unwrap_err().to_string();
    assert!(error.contains(file.path().to_str().unwrap()), "{error}");
}

#[test]
fn two_models_share_the_budget_and_keep_their_hot_prompts() -> Result<()> {
    let (dir, models) = (tempdir().unwrap(), [700, 3000].map(Samples::new));
    let store = DiskStore::open(&dir, 80_000)?;
    models.iter().try_for_each(|model| model.put(&store, 0..4).map(drop))?;
    for first in (4..400).step_by(4) {
        let model = models[first / 100 % 2];
        model.put(&store, first..first + 4)?;
        assert_eq!(store.used_bytes(), Some(len_bytes(dir.path())));
        assert!(len_bytes(dir.path()) <= 80_000);
        for model in models {
            assert_eq!(store.contains(&model.keys(0..4))?, [true; 4]);
        }
    }
    drop(store);
    let store = DiskStore::open(&dir, 80_000)?;
    assert_eq!(models[0].served(&store, 0..4)?, [0, 1, 2, 3]);
    assert_eq!(models[1].served(&store, (0..4).chain(385..400))?.len(), 19);
    Ok(())
}

#[test]
fn the_order_of_use_at_the_last_flush_outlives_the_process() -> Result<()> {
    let (dir, samples) = (tempdir().unwrap(), Samples::new(100));
    let store = DiskStore::open(&dir, 4096 + 500)?;
    samples.put(&store, 0..5)?;
    store.contains(&samples.keys(0..2))?;
    samples.put(&store, [2])?;
    store.flush()?;
    drop(store);
    let evicted = samples.put(&DiskStore::open(&dir, 4096 + 500)?, 5..10)?;
    assert_eq!(evicted, samples.keys([3, 4, 1, 0, 2]));
    Ok(())
}

#[rstest]
fn a_prompt_is_evicted_from_its_end(#[values(false, true)] restarts: bool) -> Result<()> {
    // A thousand blocks, and their sixteen tables.
    const BUDGET_BYTES: u64 = 1000 * 100 + 16 * 4096;
    let (dir, samples) = (tempdir().unwrap(), Samples::new(100));
    let mut store = DiskStore::open(&dir, BUDGET_BYTES)?;
    assert_eq!(samples.put_prompt(&store, 0..600)?, []);
    if restarts {
        store.flush()?;
        drop(store);
        store = DiskStore::open(&dir, BUDGET_BYTES)?;
    }
    assert_eq!(samples.put_prompt(&store, 600..1010)?, samples.keys((590..600).rev()));
    assert_eq!(samples.served(&store, 0..600)?, Vec::from_iter(0..590));
    assert_eq!((store.used_bytes(), len_bytes(dir.path())), (Some(BUDGET_BYTES), BUDGET_BYTES));
    // Reading the first prompt, from its start, has not changed the order.
    assert_eq!(samples.put(&store, [2000])?, samples.keys([589]));
    Ok(())
}

#[test]
fn later_writes_record_the_order_of_use_with_no_flush() -> Result<()> {
    const BUDGET_BYTES: u64 = 4096 + 5 * (32 << 10);
    let (dir, samples) = (tempdir().unwrap(), Samples::new(32 << 10));
    let store = DiskStore::open(&dir, BUDGET_BYTES)?;
    samples.put_prompt(&store, 0..4)?;
    samples.put(&store, [4])?;
    drop(store);
    let evicted = samples.put(&DiskStore::open(&dir, BUDGET_BYTES)?, 5..10)?;
    assert_eq!(evicted, samples.keys([3, 2, 1, 0, 4]));
    Ok(())
}

#[test]
fn blocks_that_a_shrinking_file_moves_keep_their_turn_through_a_restart() -> Result<()> {
    const BUDGET_BYTES: u64 = 2 * 4096 + 4000;
    let (dir, [small, large]) = (tempdir().unwrap(), [600, 900].map(Samples::new));
    let store = DiskStore::open(&dir, BUDGET_BYTES)?;
    small.put_prompt(&store, 0..8)?;
    small.put_prompt(&store, 8..13)?;
    assert_eq!(large.put(&store, [0])?, small.keys((0..8).rev()));
    store.flush()?;
    drop(store);
    let evicted = small.put(&DiskStore::open(&dir, BUDGET_BYTES)?, 20..25)?;
    assert_eq!(evicted, small.keys((8..13).rev()));
    Ok(())
}

#[test]
fn a_smaller_budget_holds_from_the_moment_of_opening() -> Result<()> {
    let (dir, models) = (tempdir().unwrap(), [700, 1000].map(Samples::new));
    for model in models {
        model.put(&DiskStore::open(&dir, ROOMY_BYTES)?, 0..100)?;
    }
    let store = DiskStore::open(&dir, 60_000)?;
    assert!((55_000..=60_000).contains(&len_bytes(dir.path())));
    for model in models {
        assert!(model.served(&store, 0..100)?.len() > 25);
    }
    drop(store);
    let error = models[0].put(&DiskStore::open(&dir, 0)?, [0]).unwrap_err().to_string();
    assert!(error.starts_with("a block of 700 bytes"), "{error}");
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
    Ok(())
}

#[test]
fn the_number_of_files_is_bounded() -> Result<()> {
    let dir = tempdir().unwrap();
    let store = DiskStore::open(&dir, ROOMY_BYTES)?;
    for block_bytes in 1..=34 {
        Samples::new(block_bytes).put(&store, [0])?;
        assert_eq!(store.contains(&Samples::new(1).keys([0]))?, [true]);
    }
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 32);
    Ok(())
}

#[test]
fn files_that_it_did_not_write_are_left_alone() -> Result<()> {
    let (dir, other, samples) = (tempdir().unwrap(), tempdir().unwrap(), Samples::new(100));
    let path = |number: usize| dir.path().join(format!("blocks-100-{number}.kv"));
    samples.put(&DiskStore::open(&other, ROOMY_BYTES)?, [999])?;
    let others = other.path().join("blocks-100-0.kv");
    symlink(&others, path(0)).unwrap();
    symlink(other.path().join("missing"), path(1)).unwrap();
    fs::write(path(2), "notes".repeat(9000)).unwrap();
    fs::write(path(3), "").unwrap();
    fs::copy(&others, path(4)).unwrap();
    fs::copy(&others, dir.path().join("backup.kv")).unwrap();
    fs::create_dir(path(5)).unwrap();
    let listing = || {
        let entries = [&dir, &other].into_iter().flat_map(|dir| fs::read_dir(dir).unwrap());
        let paths = entries.map(|entry| entry.unwrap().path());
        BTreeMap::from_iter(paths.map(|path| (path.clone(), fs::read(path).ok())))
    };
    let before = listing();

    let store = DiskStore::open(&dir, 6000)?;
    samples.put(&store, 0..100)?;
    store.flush()?;
    assert_eq!(samples.served(&store, [99, 999])?, [99]);
    store.clear()?;
    drop(store);
    drop(DiskStore::open(&dir, 0)?);
    assert_eq!(listing(), before);
    Ok(())
}

#[test]
fn a_file_that_is_replaced_under_it_fails_one_flush_and_is_left_alone() -> Result<()> {
    let (dir, samples) = (tempdir().unwrap(), Samples::new(100));
    let (store, path) = (DiskStore::open(&dir, ROOMY_BYTES)?, dir.path().join("blocks-100-0.kv"));
    samples.put(&store, [0])?;
    fs::remove_file(&path).unwrap();
    fs::write(&path, "notes").unwrap();
    samples.put(&store, [1])?;
    assert!(store.flush().unwrap_err().to_string().contains("deleted or replaced"));
    samples.put(&store, [1])?;
    store.flush()?;
    drop(store);
    assert_eq!(samples.served(&DiskStore::open(&dir, ROOMY_BYTES)?, 0..2)?, [1]);
    assert_eq!(fs::read(&path).unwrap(), b"notes");
    Ok(())
}
