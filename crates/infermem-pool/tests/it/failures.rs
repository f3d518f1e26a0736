use infermem_device::DType::{F16, F32};
use infermem_device::Error::{Injected, SizeOverflow, TooLarge};
use infermem_device::{Device, FaultSite, Faulty, HostBackend, Limited, Tracked};
use infermem_pool::{BlockSpec, Error, MemoryPool};
use rstest::rstest;

use crate::Outcome;

fn failing_pool(nth: u64) -> (MemoryPool, Tracked) {
    let tracked = Tracked::new(HostBackend::new());
    let faulty = Faulty::new(tracked.clone());
    faulty.fail_nth(FaultSite::Allocate, nth);
    (MemoryPool::new(&Device::new(faulty)), tracked)
}

#[rstest]
fn failing_any_public_allocation_loses_nothing(#[values(0, 1, 2, 3)] nth: u64) -> Outcome {
    let (mut pool, tracked) = failing_pool(nth);
    let outcome = pool.allocate_public_blocks(4);
    assert!(matches!(outcome, Err(Error::Device { cause: Injected { .. }, .. })));
    assert_eq!(
        (pool.public_free_count(), pool.public_used_count(), tracked.stats().num_live),
        (0, 0, 0)
    );
    pool.allocate_public_blocks(4)?;
    assert_eq!((pool.public_free_count(), tracked.stats().live_bytes), (4, 4 * 4096));
    drop(pool);
    assert!(tracked.leak_report().is_empty());
    Ok(())
}

#[rstest]
fn failing_any_private_allocation_loses_nothing(#[values(1, 2, 3)] nth: u64) -> Outcome {
    let (mut pool, tracked) = failing_pool(nth);
    let specs = [BlockSpec::new(5, F32), BlockSpec::new(81, F16), BlockSpec::new(7, F16)];
    pool.allocate_private_blocks([specs[0]])?;
    let outcome = pool.allocate_private_blocks(specs);
    assert!(matches!(outcome, Err(Error::Device { spec, .. }) if spec == specs[nth as usize - 1]));
    assert_eq!(tracked.stats().num_live, 1);
    assert!(matches!(pool.get_private_block(81, F16), Err(Error::UnknownSpec { .. })));
    pool.get_private_block(5, F32)?;
    assert!(matches!(
        pool.get_private_block(5, F32),
        Err(Error::SpecExhausted { num_blocks: 1, .. })
    ));
    Ok(())
}

#[test]
fn sizes_that_can_never_fit_are_refused_before_any_allocation() {
    let tracked = Tracked::new(HostBackend::new());
    let device = Device::new(Limited::new(tracked.clone(), 1 << 20));
    let cause = |outcome| match outcome {
        Err(Error::Device { cause, .. }) => cause,
        other => panic!("{other:?}"),
    };
    let mut pool = MemoryPool::new(&device);
    assert!(matches!(cause(pool.allocate_public_blocks(257)), TooLarge { .. }));
    assert!(matches!(cause(pool.allocate_public_blocks(usize::MAX)), SizeOverflow { .. }));
    let huge = BlockSpec::new(usize::MAX, F32);
    assert!(matches!(cause(pool.allocate_private_blocks([huge])), SizeOverflow { .. }));
    let mut empty_blocks = MemoryPool::with_public_spec(&device, BlockSpec::new(0, F32));
    assert!(matches!(cause(empty_blocks.allocate_public_blocks(1 << 30)), TooLarge { .. }));
    assert_eq!(tracked.stats().num_allocations, 0);
    assert!(pool.allocate_public_blocks(256).is_ok());
}

#[rstest]
fn blocks_that_can_never_fit_together_are_too_large_with_their_padding(
    #[values(true, false)] are_public: bool,
) -> Outcome {
    // Each takes 512 bytes for its 260.
    let spec = BlockSpec::new(65, F32);
    let device = Device::new(Limited::new(HostBackend::new(), 1024));
    let mut pool = MemoryPool::with_public_spec(&device, spec);
    let mut allocate = |num_blocks| match are_public {
        true => pool.allocate_public_blocks(num_blocks),
        false => pool.allocate_private_blocks(vec![spec; num_blocks]),
    };
    assert!(matches!(
        allocate(3),
        Err(Error::Device { cause: TooLarge { requested_bytes: 1536, capacity_bytes: 1024 }, .. })
    ));
    Ok(allocate(2)?)
}
