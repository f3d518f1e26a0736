use infermem_device::DType::{F16, F32};
use infermem_device::{Device, HostBackend, Limited};
use infermem_pool::{BlockSpec, Error, ForeignBlock, MemoryPool, PrivateBlock, PublicBlock};

use crate::Outcome;

pub fn pool_of(num_blocks: usize) -> MemoryPool {
    let mut pool = MemoryPool::new(&Device::host());
    pool.allocate_public_blocks(num_blocks).unwrap();
    pool
}

fn counts(pool: &MemoryPool) -> (usize, usize) {
    (pool.public_used_count(), pool.public_free_count())
}

#[test]
fn a_block_has_the_count_type_and_device_that_it_was_given() -> Outcome {
    let (accelerator, cpu) = (Device::new(Limited::new(HostBackend::new(), 4096)), Device::host());
    let public = PublicBlock::new(&accelerator, BlockSpec::new(123, F16))?;
    assert_eq!((public.num_elements(), public.dtype(), public.size_in_bytes()), (123, F16, 246));
    assert_eq!((public.device(), public.payload().typed::<u16>()?.len()), (&accelerator, 123));
    let private = PrivateBlock::new(&cpu, BlockSpec::new(77, F32))?;
    assert_eq!((private.num_elements(), private.dtype(), private.size_in_bytes()), (77, F32, 308));
    assert_eq!((private.device(), private.payload().typed::<f32>()?.len()), (&cpu, 77));
    assert_ne!(public.device(), private.device());
    Ok(())
}

#[test]
fn public_blocks_are_counted_and_listed_as_they_go_out_and_come_back() -> Outcome {
    let mut pool = pool_of(4);
    let first = pool.pop_public_block()?;
    assert_eq!((first.spec(), first.device()), (BlockSpec::new(1024, F32), pool.device()));
    assert_eq!((counts(&pool), pool.public_used_blocks()), ((1, 3), vec![first.id()]));
    let second = pool.pop_public_block()?;
    assert_eq!((counts(&pool), pool.public_used_blocks()), ((2, 2), vec![first.id(), second.id()]));
    assert!(!first.payload().overlaps(second.payload()));
    for block in [first, second] {
        let id = block.id();
        assert!(!pool.public_free_blocks().contains(&id));
        pool.free_public_block(block)?;
        assert!(pool.public_free_blocks().contains(&id));
    }
    assert_eq!((counts(&pool), pool.public_used_blocks()), ((0, 4), vec![]));
    Ok(())
}

#[test]
fn reuse_is_last_in_first_out() -> Outcome {
    let mut pool = pool_of(4);
    let [a, b, c] = [(); 3].map(|()| pool.pop_public_block().unwrap());
    let wanted = [&c, &a, &b].map(|block| block.payload().address());
    [b, a, c].into_iter().try_for_each(|block| pool.free_public_block(block))?;
    assert_eq!(pool.public_free_blocks(), [2, 0, 1, 3]);
    assert_eq!([(); 3].map(|()| pool.pop_public_block().unwrap().payload().address()), wanted);
    Ok(())
}

#[test]
fn each_private_block_has_exactly_its_spec_and_is_given_once() -> Outcome {
    let mut pool = pool_of(0);
    let specs = [BlockSpec::new(5, F32), BlockSpec::new(81, F16), BlockSpec::new(5, F32)];
    pool.allocate_private_blocks(specs)?;
    assert!(matches!(pool.get_private_block(5, F16), Err(Error::UnknownSpec { .. })));
    let blocks = specs.map(|spec| pool.get_private_block(spec.num_elements, spec.dtype).unwrap());
    assert_eq!(blocks.each_ref().map(|block| block.spec()), specs);
    assert_eq!(blocks.each_ref().map(|block| block.size_in_bytes()), [20, 162, 20]);
    assert!(!blocks[0].payload().overlaps(blocks[2].payload()));
    let exhausted = pool.get_private_block(5, F32).unwrap_err();
    assert_eq!(exhausted.to_string(), "all 2 private blocks of 5 float32 have been given out");
    pool.allocate_private_blocks([specs[0]])?;
    assert_eq!(pool.get_private_block(5, F32)?.spec(), specs[0]);
    Ok(())
}

#[test]
fn popping_from_an_empty_pool_changes_nothing() -> Outcome {
    let mut pool = pool_of(1);
    let only = pool.pop_public_block()?;
    assert!(matches!(
        pool.pop_public_block(),
        Err(Error::NoFreeBlocks { num_used: 1, num_pending: 0, .. })
    ));
    pool.free_public_block(only)?;
    assert_eq!(counts(&pool), (0, 1));
    Ok(())
}

#[test]
fn another_pools_block_is_handed_back() -> Outcome {
    let mut home = pool_of(1);
    let mut other = MemoryPool::new(home.device());
    other.allocate_public_blocks(1)?;
    let _same_id = other.pop_public_block()?;
    let ForeignBlock(block) = other.free_public_block(home.pop_public_block()?).unwrap_err();
    assert!(other.free_public_block(PublicBlock::new(home.device(), home.public_spec())?).is_err());
    home.free_public_block(block)?;
    assert_eq!((counts(&home), counts(&other)), ((0, 1), (1, 0)));
    Ok(())
}

#[test]
fn public_blocks_are_allocated_only_once() {
    let mut pool = pool_of(4);
    assert!(matches!(
        pool.allocate_public_blocks(2),
        Err(Error::AlreadyAllocated { num_blocks: 4, .. })
    ));
    assert_eq!(counts(&pool), (0, 4));
}
