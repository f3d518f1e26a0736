#![cfg(unix)]

use infermem_device::{
    Access, Device, Error, FaultSite, Faulty, HostBackend, Limited, Tracked, ViewPlan,
};

use crate::Outcome;

const PAGE: usize = 2 << 20;

#[test]
fn wrappers_count_limit_and_fail_pages_but_not_addresses() -> Outcome {
    let tracked = Tracked::new(HostBackend::new());
    let faulty = Faulty::new(Limited::new(tracked.clone(), 3 * PAGE));
    let mut pages = Device::new(faulty.clone()).reserve(100 * PAGE, "arena")?;
    pages.map(..2 * PAGE)?;
    assert!(matches!(pages.map(2 * PAGE..4 * PAGE), Err(Error::OutOfMemory { .. })));
    assert!(matches!(pages.map(..), Err(Error::TooLarge { .. })));
    pages.unmap(..PAGE)?;
    faulty.fail_nth(FaultSite::Allocate, 1);
    assert!(matches!(pages.map(..3 * PAGE), Err(Error::Injected { .. })));
    assert_eq!((pages.mapped_bytes(), tracked.stats().reserved_bytes), (PAGE, PAGE));
    drop(pages);
    assert!(tracked.leak_report().is_empty());
    Ok(())
}

#[test]
fn overlapping_buffers_cannot_be_viewed_at_once() -> Outcome {
    let mut pages = Device::host().reserve(PAGE, "arena")?;
    pages.map(..)?;
    let (first, second) = (pages.buffer(..8)?, pages.buffer(4..12)?);
    let nested = first.map_mut(|_: &mut [u8]| second.map(<[u8]>::len))?;
    assert!(matches!(nested, Err(Error::WouldDeadlock)));
    Ok(())
}

#[test]
fn a_view_plan_keeps_the_pages_of_all_its_buffers() -> Outcome {
    let (mut pages, mut plan) = (Device::host().reserve(2 * PAGE, "arena")?, ViewPlan::new());
    pages.map(..)?;
    plan.push([(&pages.buffer(..8)?, Access::Read), (&pages.buffer(PAGE..)?, Access::Write)])?;
    assert!(matches!(pages.unmap(PAGE..), Err(Error::PageInUse { .. })));
    plan.clear();
    Ok(pages.unmap(..)?)
}
