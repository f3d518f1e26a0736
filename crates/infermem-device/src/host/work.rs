//! What each operation does when its turn comes.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::Arc;

use crate::claim::with_claim;
use crate::{Access, Buffer, CopyRange, Error, HostTask, Result};

pub(super) fn upload(src: &[u8], dst: &Buffer) -> Result<()> {
    dst.map_mut(|dst: &mut [u8]| dst[..src.len()].copy_from_slice(src))
}

pub(crate) fn download(src: &Buffer, dst: &mut [u8]) -> Result<()> {
    src.map(|src: &[u8]| dst.copy_from_slice(&src[..dst.len()]))
}

pub(super) fn memset(dst: &Buffer, value: u8) -> Result<()> {
    dst.map_mut(|dst: &mut [u8]| dst.fill(value))
}

/// Uses pointers, because the two buffers may overlap even though no single range does.
pub(super) fn copy(
    src: &Buffer,
    dst: &Buffer,
    ranges: impl Iterator<Item = CopyRange>,
) -> Result<()> {
    if let Some(buffer) = [src, dst].into_iter().find(|buffer| !buffer.is_mappable()) {
        return Err(Error::NotMappable { memory_type: buffer.memory_type() });
    }
    with_claim(&[(src, Access::Read), (dst, Access::Write)], || {
        for CopyRange { src_offset_bytes, dst_offset_bytes, len_bytes } in ranges {
            src.check_span(src_offset_bytes, len_bytes)?;
            dst.check_span(dst_offset_bytes, len_bytes)?;
            // SAFETY: both spans are inside live host memory, and the claim keeps other users out.
            unsafe {
                let from = src.as_ptr().add(src_offset_bytes);
                ptr::copy(from, dst.as_ptr().add(dst_offset_bytes), len_bytes);
            }
        }
        Ok(())
    })?
}

pub(crate) fn call(task: Arc<dyn HostTask>) -> Result<()> {
    contain(move || task.run().map_err(|error| Error::HostFunction(error.into())))
}

/// Turns a panic into an error. What `work` owns is dropped inside, since that can panic too.
pub(crate) fn contain(work: impl FnOnce() -> Result<()>) -> Result<()> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| Err(Error::from_panic(&*payload)))
}
