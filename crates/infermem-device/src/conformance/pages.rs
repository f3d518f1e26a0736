//! Virtual memory, on devices that have it.

use super::{Check, bytes_of, checks};
use crate::StreamMode::{Inline, Queued};
use crate::{Device, Error, Reservation, Result};

pub(super) const CHECKS: &[Check<Device>] = checks![
    memory_grows_in_place_and_comes_back_zeroed,
    an_unmapped_page_cannot_be_reached,
    queued_work_keeps_its_pages_mapped,
    bad_ranges_map_nothing,
];

/// Runs `check` on a reservation of four pages, with the size of one.
fn with_pages(device: &Device, check: impl FnOnce(Reservation, usize) -> Result<()>) -> Result<()> {
    match device.page_bytes() {
        Err(Error::Unsupported { .. }) => {
            assert!(matches!(device.reserve(1, "x"), Err(Error::Unsupported { .. })));
            Ok(())
        }
        page => check(device.reserve(3 * page.clone()? + 1, "pages")?, page?),
    }
}

fn memory_grows_in_place_and_comes_back_zeroed(device: &Device) -> Result<()> {
    with_pages(device, |mut pages, page| {
        let stream = device.stream(Inline)?;
        assert_eq!((pages.len_bytes(), pages.mapped_bytes()), (4 * page, 0));
        pages.map(..page)?;
        stream.memset(&pages.buffer(page - 2..page)?, 1)?;
        pages.map(..2 * page)?;
        let across = pages.buffer(page - 2..page + 2)?;
        assert_eq!(across.address(), pages.address() + page - 2);
        assert_eq!(bytes_of(&stream, &across)?, [1, 1, 0, 0]);
        stream.memset(&across, 2)?;
        drop(across);
        pages.unmap(..page)?;
        pages.map(..page)?;
        assert_eq!(bytes_of(&stream, &pages.buffer(page - 2..page + 2)?)?, [0, 0, 2, 2]);
        Ok(())
    })
}

fn an_unmapped_page_cannot_be_reached(device: &Device) -> Result<()> {
    with_pages(device, |mut pages, page| {
        pages.map(..3 * page)?;
        pages.unmap(page..2 * page)?;
        for range in [0..page + 1, 2 * page - 1..3 * page, 0..3 * page] {
            let outcome = pages.buffer(range);
            assert!(
                matches!(outcome, Err(Error::NotMapped { offset_bytes }) if offset_bytes == page)
            );
        }
        let last = pages.buffer(3 * page - 4..3 * page)?;
        let outcome = pages.unmap(..);
        assert!(
            matches!(outcome, Err(Error::PageInUse { offset_bytes }) if offset_bytes == 2 * page)
        );
        assert_eq!(pages.mapped_bytes(), 2 * page);
        drop(pages);
        assert_eq!(bytes_of(&device.stream(Inline)?, &last)?, [0; 4]);
        Ok(())
    })
}

fn queued_work_keeps_its_pages_mapped(device: &Device) -> Result<()> {
    with_pages(device, |mut pages, page| {
        let stream = device.stream(Queued)?;
        pages.map(..page)?;
        let hold = stream.hold()?;
        stream.memset(&pages.buffer(..4)?, 1)?;
        assert!(matches!(pages.unmap(..), Err(Error::PageInUse { offset_bytes: 0 })));
        drop(hold);
        stream.synchronize()?;
        pages.unmap(..)
    })
}

fn bad_ranges_map_nothing(device: &Device) -> Result<()> {
    with_pages(device, |mut pages, page| {
        assert!(matches!(pages.map(..page + 1), Err(Error::NotWholePages { .. })));
        assert!(matches!(pages.unmap(1..), Err(Error::NotWholePages { .. })));
        assert!(matches!(pages.map(..5 * page), Err(Error::OutOfBounds { .. })));
        assert_eq!((pages.mapped_bytes(), pages.buffer(5..5)?.len_bytes()), (0, 0));
        assert!([usize::MAX, usize::MAX / 4].iter().all(|&len| device.reserve(len, "x").is_err()));
        device.reserve(0, "empty")?.map(..)
    })
}
