use infermem_device::StreamMode;
use infermem_pool::Error;

use crate::Outcome;
use crate::baseline::pool_of;

#[test]
fn a_block_is_not_reused_until_the_work_queued_on_it_is_done() -> Outcome {
    let mut pool = pool_of(2);
    let stream = pool.device().stream(StreamMode::Queued)?;
    let (hold, busy) = (stream.hold()?, pool.pop_public_block()?);
    let busy_id = busy.id();
    stream.memset(busy.payload(), 7)?;
    pool.free_public_block(busy)?;
    assert_eq!(
        (pool.public_used_count(), pool.public_pending_count(), pool.public_free_count()),
        (0, 1, 1)
    );

    let other = pool.pop_public_block()?;
    assert_ne!(other.id(), busy_id);
    assert!(matches!(
        pool.pop_public_block(),
        Err(Error::NoFreeBlocks { num_used: 1, num_pending: 1, .. })
    ));
    drop(hold);
    stream.synchronize()?;
    let reused = pool.pop_public_block()?;
    assert_eq!((reused.id(), reused.payload().map(|bytes: &[u8]| bytes[0])?), (busy_id, 7));
    Ok(())
}

#[test]
fn a_slice_that_was_kept_holds_its_block_back() -> Outcome {
    let mut pool = pool_of(1);
    let block = pool.pop_public_block()?;
    let kept = block.payload().slice(..4)?;
    pool.free_public_block(block)?;
    assert_eq!(pool.reclaim(), 0);
    drop(kept);
    assert_eq!((pool.reclaim(), pool.public_pending_count(), pool.public_free_count()), (1, 0, 1));
    Ok(())
}

#[test]
fn a_block_outlives_its_pool() -> Outcome {
    let mut pool = pool_of(1);
    let block = pool.pop_public_block()?;
    drop(pool);
    let stream = block.device().stream(StreamMode::Inline)?;
    stream.upload(&[1.5f32], block.payload())?;
    assert_eq!(block.payload().map(|values: &[f32]| values[0])?, 1.5);
    Ok(())
}
