//! The host tier, beside one `memcpy` of all the bytes.

use anyhow::Result;
use infermem::Device;
use infermem::tier::HostStore;

use crate::plain::Plain;
use crate::{Args, Pieces};

pub fn rates(args: &Args, pieces: Pieces) -> Result<()> {
    let (device, len_bytes, suffix) = (Device::host(), args.len_bytes(), pieces.suffix);
    // It is full after the first save, so every timed one evicts as much as it stores.
    let mut rig = args.rig(HostStore::new(len_bytes), pieces)?;
    let (mut plain, kept) = (Plain::new(len_bytes)?, device.alloc_pinned(len_bytes, "kept")?);

    let mut save = || plain.save(|bytes| Ok(kept.map_mut(|kept| kept.copy_from_slice(bytes))?));
    let [ours, theirs] = [rig.save()?, save()?].map(|seconds| len_bytes as f64 / seconds / 1e9);
    args.report().text(&format!(
        "tier/host{suffix}: one save to untouched pages: {ours:.2} against {theirs:.2} GB/s"
    ));
    args.compare(&format!("tier/host/save{suffix}"), "memcpy", [&mut || rig.save(), &mut save])?;
    let mut load = || plain.load(|bytes| Ok(kept.map(|kept| bytes.copy_from_slice(kept))?));
    args.compare(&format!("tier/host/load{suffix}"), "memcpy", [&mut || rig.load(), &mut load])
}
