//! The frames in a folder.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use infermem::wire::{Bytes, Limits};

use crate::size;

/// Frame 0 and every one after it. Files with other names are ignored.
pub fn read(dir: &Path) -> Result<Vec<Bytes>> {
    let paths = list(dir)?;
    let (name, limits) = (dir.display(), Limits::default());
    ensure!(paths.contains_key(&0), "{name} has no 0.bin, the first frame of a message");
    if let Some((missing, next)) = (0..).zip(paths.keys()).find(|&(at, &index)| at != index) {
        bail!("{name} has {next}.bin but no {missing}.bin");
    }
    ensure!(paths.len() <= limits.max_frames, "{name} has more than {} frames", limits.max_frames);

    let mut total_bytes = 0u64;
    for (&index, path) in &paths {
        let metadata = fs::metadata(path).with_context(|| cannot_read(path))?;
        // A pipe or a device might never end.
        ensure!(metadata.is_file(), "{} is not a regular file", path.display());
        total_bytes = total_bytes.saturating_add(metadata.len());
        let (what, max_bytes) = match index {
            0 => ("frame 0", limits.max_header_bytes as u64),
            _ => ("the message", limits.max_message_bytes),
        };
        ensure!(total_bytes <= max_bytes, "{name}: {what} is over {}", size::Bytes(max_bytes));
    }
    paths
        .values()
        .map(|path| Ok(fs::read(path).with_context(|| cannot_read(path))?.into()))
        .collect()
}

fn list(dir: &Path) -> Result<BTreeMap<u64, PathBuf>> {
    ensure!(!dir.is_file(), "{} is a file; give the folder that holds 0.bin", dir.display());
    let mut paths = BTreeMap::new();
    for entry in fs::read_dir(dir).with_context(|| cannot_read(dir))? {
        let path = entry.with_context(|| cannot_read(dir))?.path();
        if let Some(index) = frame_index(&path)
            && let Some(other) = paths.insert(index, path.clone())
        {
            bail!("{} and {} are both frame {index}", other.display(), path.display());
        }
    }
    Ok(paths)
}

/// Takes `007.bin` and `7.BIN` too.
fn frame_index(path: &Path) -> Option<u64> {
    let (digits, extension) = path.file_name()?.to_str()?.split_once('.')?;
    let is_frame =
        extension.eq_ignore_ascii_case("bin") && digits.bytes().all(|byte| byte.is_ascii_digit());
    is_frame.then(|| digits.parse().ok())?
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}
