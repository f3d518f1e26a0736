//! The disk tier, beside one plain file.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use infermem::Device;
use infermem::tier::{BlockPool, DiskStore, Key, Namespace, Store};
use tempfile::{TempDir, tempdir_in};

use crate::plain::{BATCH_BYTES, Plain};
use crate::{Args, Pieces};

/// Each side writes to an empty folder, and syncs its file and the folder once, at the end.
pub fn rates(args: &Args, pieces: Pieces) -> Result<()> {
    let (our_dir, plain_dir) = (tempdir_in(&args.dir)?, tempdir_in(&args.dir)?);
    let store = Arc::new(DiskStore::open(&our_dir, 2 * args.len_bytes() as u64)?);
    let mut rig = args.rig(Arc::clone(&store), pieces)?;
    let (mut plain, path) = (Plain::new(args.len_bytes())?, plain_dir.path().join("blocks"));

    let mut save = || {
        store.clear()?;
        sync_folder(our_dir.path())?;
        rig.save()
    };
    let mut write = || {
        if path.exists() {
            fs::remove_file(&path)?;
        }
        sync_folder(plain_dir.path())?;
        plain.save(|bytes| {
            let mut file = File::create_new(&path)?;
            bytes.chunks(BATCH_BYTES).try_for_each(|batch| file.write_all(batch))?;
            file.sync_data()?;
            sync_folder(plain_dir.path())
        })
    };
    let name = |action| format!("tier/disk/{action}{}", pieces.suffix);
    args.compare(&name("write"), "sequential writes", [&mut save, &mut write])?;

    for (name, is_cold) in [(name("read"), false), (name("read-cold"), true)] {
        if is_cold && cfg!(not(target_os = "linux")) {
            args.report().text(&format!("{name}: skipped, as it needs Linux"));
            continue;
        }
        let prepare = |dir: &TempDir| if is_cold { drop_cached_pages(dir.path()) } else { Ok(()) };
        let mut load = || prepare(&our_dir).and_then(|()| rig.load());
        let mut read = || {
            prepare(&plain_dir)?;
            plain.load(|bytes| {
                let mut file = File::open(&path)?;
                Ok(bytes.chunks_mut(BATCH_BYTES).try_for_each(|batch| file.read_exact(batch))?)
            })
        };
        args.compare(&name, "sequential reads", [&mut load, &mut read])?;
    }
    Ok(())
}

fn sync_folder(dir: &Path) -> Result<()> {
    Ok(File::open(dir)?.sync_all()?)
}

/// The files are synced, so the kernel can drop every page. A disk may have a cache of its own.
fn drop_cached_pages(dir: &Path) -> Result<()> {
    for entry in fs::read_dir(dir)? {
        let _file = File::open(entry?.path())?;
        #[cfg(target_os = "linux")]
        rustix::fs::fadvise(_file, 0, None, rustix::fs::Advice::DontNeed)?;
    }
    Ok(())
}

/// Opening reads no block's bytes, so small blocks stand in for large ones.
pub fn opening(args: &Args) -> Result<()> {
    const NUM_BLOCKS: usize = 10_000;
    const BUDGET_BYTES: u64 = 1 << 30;

    let (pool, namespace) = (BlockPool::new(&Device::host(), 4096, 1)?, Namespace::new([]));
    let fill = |num_blocks| -> Result<_> {
        let (dir, block) = (tempdir_in(&args.dir)?, pool.take()?);
        let keys = Vec::from_iter((0..num_blocks).map(|at| namespace.key(&[0; 32], at, 0)));
        let store = DiskStore::open(&dir, BUDGET_BYTES)?;
        store
            .put(&Vec::from_iter(keys.iter().map(|&key| (key, block.clone()))), &mut Vec::new())?;
        store.flush()?;
        Ok((dir, keys))
    };
    let open = |(dir, keys): &(TempDir, Vec<Key>)| {
        let start = Instant::now();
        let store = DiskStore::open(dir, BUDGET_BYTES)?;
        let seconds = start.elapsed().as_secs_f64();
        ensure!(store.contains(keys)? == vec![true; keys.len()], "the store has lost blocks");
        Ok(seconds)
    };
    let (large, small) = (fill(10 * NUM_BLOCKS)?, fill(NUM_BLOCKS)?);
    let [large, small] = args.race([&mut || open(&large), &mut || open(&small)])?;
    let detail = format!(
        "{:.2} ms for {NUM_BLOCKS} blocks, and {:.1} times that for ten times as many",
        small * 1e3,
        large / small
    );
    args.report().ratio("tier/disk/open", "linear growth", 10.0 * small / large, &detail);
    Ok(())
}
