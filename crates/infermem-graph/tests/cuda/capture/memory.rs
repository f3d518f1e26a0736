//! The arena and the allocator around real captures.

use std::thread;

use infermem_device::Access;
use infermem_device::StreamMode::Queued;
use infermem_device::cuda::KernelArg::Buffer;
use infermem_graph::capture::{Error, Pass};
use infermem_pool::caching::{self, CachingAllocator};
use rstest::rstest;

use super::{MIB, Rig, capture, launch};

#[rstest]
fn the_bytes_held_follow_the_peak_of_the_largest_bucket(
    #[values(false, true)] has_segments: bool,
    #[values(false, true)] is_raw: bool,
) {
    Rig::on_gpu(1, |mut rig| {
        if has_segments {
            rig.allocator = CachingAllocator::builder(&rig.device).segment_bytes(MIB).build()?;
        }
        // Ten layers, each of 1 MiB a row.
        let forward = |pass: &mut Pass| {
            let mut x = rig.tokens.buffer().clone();
            for _ in 0..10 {
                let y = rig.tensor(pass.num_rows() * MIB / 4)?;
                if is_raw {
                    rig.raw(&rig.kernels.scale, [&x, &y], 1, pass.num_rows())?;
                } else {
                    rig.stream.memset(&y, 0)?;
                    rig.stream.copy(&x.slice(..1)?.into(), &y)?;
                    let args = [Buffer(&x, Access::Read), Buffer(&y, Access::Write)];
                    launch(&rig.stream, &rig.kernels.scale, args, 1, pass.num_rows())?;
                }
                x = y;
            }
            Ok(x.slice(..pass.num_rows())?)
        };
        let mut graphs = rig.builder(&[1, 2, 3, 4]).build()?;
        capture(&mut graphs, 0, forward)?;
        capture(&mut graphs, 1, forward)?;
        assert_eq!((graphs.num_graphs(), graphs.memory()?.arena_bytes), (8, 8 * MIB));
        assert_eq!(rig.replay(&mut graphs, 1, &[1, 2, 3])?, [11, 12, 13]);
        Ok(())
    });
}

#[test]
fn a_buffer_from_outside_the_arena_lives_as_long_as_the_graph_that_copies_it() {
    Rig::on_gpu(4, |rig| {
        let weights = rig.device.alloc_typed::<u32>(1, "weights")?;
        let mut graphs = rig.builder(&[1]).build()?;
        capture(&mut graphs, 0, |_| {
            let y = rig.tensor(1)?;
            Ok(rig.stream.copy(&weights, &y).map(|()| y)?)
        })?;
        rig.stream.synchronize()?;
        assert!(!weights.is_unique());
        graphs.clear();
        assert!(weights.is_unique());
        Ok(())
    });
}

#[rstest]
fn eager_work_never_gets_what_a_graph_uses(#[values(false, true)] is_checking: bool) {
    Rig::on_gpu(4, |mut rig| {
        rig.allocator = CachingAllocator::builder(&rig.device).checking(is_checking).build()?;
        let mut earlier = Some(rig.tensor(1)?);
        earlier.as_ref().unwrap().upload(&rig.stream, &[5])?;
        let mut graphs = rig.builder(&[1]).num_warm_ups(0).build()?;
        capture(&mut graphs, 0, |pass| {
            let y = rig.scale(2)(pass)?;
            rig.raw(&rig.kernels.mix, [&earlier.take().unwrap(), &y], 1, 1).map(|()| y)
        })?;
        let eager = [(); 8].map(|()| rig.tensor(1).unwrap());
        eager.iter().try_for_each(|buffer| buffer.upload(&rig.stream, &[9]))?;
        assert_eq!(rig.replay(&mut graphs, 0, &[1])?, [31 * 3 + 5]);
        assert_eq!(eager.map(|buffer| buffer.to_vec(&rig.stream).unwrap()[0]), [9; 8]);

        assert_eq!(rig.allocator.stats().num_live, 1);
        graphs.clear();
        assert_eq!(rig.allocator.stats().num_live, 0);
        Ok(())
    });
}

#[test]
fn another_thread_allocates_frees_and_trims_during_a_capture() {
    Rig::on_gpu(8, |rig| {
        let side = rig.device.stream(Queued)?;
        let mut graphs = rig.builder(&[1]).build()?;
        let mut earlier = Some(rig.tensor(MIB)?);
        capture(&mut graphs, 0, |pass| {
            let y = rig.scale(2)(pass)?;
            let earlier = earlier.take_if(|_| rig.stream.is_capturing());
            let work = || {
                drop(earlier);
                side.memset(&rig.allocator.alloc(&side, 3 * MIB, "side").unwrap(), 1).unwrap();
                assert!(rig.allocator.trim().unwrap() > 0);
            };
            thread::scope(|scope| _ = scope.spawn(work));
            Ok(y)
        })?;
        assert_eq!(rig.replay(&mut graphs, 0, &[4])?, [9]);
        Ok(())
    });
}

#[test]
fn an_allocator_that_the_cache_does_not_know_refuses_the_capture() {
    Rig::on_gpu(1, |rig| {
        let mut graphs = super::Cache::builder(&rig.stream, [1]).build()?;
        let Err(Error::Forward(cause)) = capture(&mut graphs, 0, rig.scale(2)) else { panic!() };
        assert!(matches!(cause.downcast_ref(), Some(caching::Error::NoArena { .. })));
        Ok(())
    });
}
