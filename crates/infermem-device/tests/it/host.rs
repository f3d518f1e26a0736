#![allow(unsafe_code)]

use std::sync::Arc;

use infermem_device::StreamMode::{Inline, Queued};
use infermem_device::{CopyPiece, CopyRange, Device, Error, MemoryType};

use crate::Outcome;

#[test]
fn an_adopted_region_is_written_in_place_and_its_owner_outlives_queued_work() -> Outcome {
    let (device, alive) = (Device::host(), Arc::new(()));
    let stream = device.stream(Queued)?;
    let mut memory = vec![1u8; 4];
    let address = memory.as_mut_ptr().expose_provenance();
    // SAFETY: `memory` is not touched again until the buffer is gone and the stream is done.
    let buffer = unsafe { device.adopt(address, 4, MemoryType::Host, "lent", Arc::clone(&alive)) }?;
    let hold = stream.hold()?;
    stream.memset(&buffer.slice(1..3)?, 9)?;
    drop(buffer);
    assert_eq!(Arc::strong_count(&alive), 2);
    drop(hold);
    stream.synchronize()?;
    assert_eq!((Arc::strong_count(&alive), memory), (1, vec![1, 9, 9, 1]));
    Ok(())
}

#[test]
fn a_null_or_wrapping_region_is_not_adopted() {
    for (address, len_bytes) in [(0, 4), (usize::MAX - 1, 4)] {
        // SAFETY: these are refused before they are used.
        let outcome =
            unsafe { Device::host().adopt(address, len_bytes, MemoryType::Host, "x", ()) };
        assert!(matches!(outcome, Err(Error::BadRegion { .. })));
    }
}

#[test]
fn an_inline_stream_cannot_be_held() -> Outcome {
    assert!(matches!(Device::host().stream(Inline)?.hold(), Err(Error::Unsupported { .. })));
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn a_large_allocation_is_aligned_for_huge_pages_and_untouched_until_used() -> Outcome {
    let buffer = Device::host().alloc(64 << 20, "kv")?;
    assert_eq!(buffer.address() % (2 << 20), 0);
    let num_resident_pages = || {
        let mut pages = vec![0u8; buffer.len_bytes() / 4096];
        // SAFETY: the range is mapped, and `pages` has a byte for each page of 4 KiB or more.
        let status = unsafe {
            libc::mincore(buffer.as_ptr().cast(), buffer.len_bytes(), pages.as_mut_ptr())
        };
        assert_eq!(status, 0);
        pages.iter().filter(|&&page| page & 1 == 1).count()
    };
    assert_eq!(num_resident_pages(), 0);
    buffer.map_mut(|bytes: &mut [u8]| bytes[0] = 1)?;
    assert!(num_resident_pages() > 0);
    Ok(())
}

#[test]
fn pieces_large_enough_to_go_past_the_caches_are_exact_at_every_alignment() -> Outcome {
    const STRIDE: usize = 36 << 10;

    let device = Device::host();
    let stream = device.stream(Inline)?;
    let bytes = Vec::from_iter(1..=251u8).repeat(STRIDE / 251);
    let (src, dst) = (device.alloc(STRIDE, "src")?, device.alloc(128 * STRIDE, "dst")?);
    stream.upload(&bytes, &src)?;
    let range = |at: usize| CopyRange::new(at % 37, at * STRIDE + at, (32 << 10) + 3 * at);
    stream
        .copy_pieces(&Vec::from_iter((0..128).map(|at| CopyPiece::new(&src, &dst, range(at)))))?;

    let mut wanted = vec![0; 128 * STRIDE];
    for CopyRange { src_offset_bytes: from, dst_offset_bytes: to, len_bytes } in (0..128).map(range)
    {
        wanted[to..][..len_bytes].copy_from_slice(&bytes[from..][..len_bytes]);
    }
    assert!(dst.map(|bytes: &[u8]| bytes == wanted)?);
    Ok(())
}
