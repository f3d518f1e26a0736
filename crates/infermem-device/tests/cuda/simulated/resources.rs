//! What the back end takes from the driver, and when it gives it back.

use infermem_cudasim::{ResourceKind, Sim};
use infermem_device::StreamMode::Queued;
use infermem_device::{Device, Error};

use crate::on_sim;

fn sizes(sim: &Sim, kind: ResourceKind) -> Vec<usize> {
    sim.live().iter().filter(|live| live.kind == kind).map(|live| live.bytes).collect()
}

#[test]
fn pinned_memory_has_its_exact_size_and_is_not_write_combined() {
    on_sim(0, |sim| {
        use infermem_device::cuda::cudarc::driver::{CudaContext, sys};

        let (pinned, mut flags) = (Device::cuda(0)?.alloc_pinned(3_000_001, "x")?, 0);
        assert_eq!(sizes(sim, ResourceKind::Pinned), [3_000_001]);
        let context = CudaContext::new(0)?;
        // SAFETY: the memory is live and pinned.
        unsafe { sys::cuMemHostGetFlags(&mut flags, pinned.as_ptr().cast()) }.result()?;
        assert_eq!(flags & sys::CU_MEMHOSTALLOC_WRITECOMBINED, 0);
        drop(context);
        crate::interop::unbind()
    });
}

#[test]
fn a_stream_that_is_never_waited_for_holds_a_bounded_amount() {
    on_sim(0, |sim| {
        let device = Device::cuda(0)?;
        let (stream, bytes) = (device.stream(Queued)?, vec![1u8; 64 << 10]);
        for _ in 0..1000 {
            stream.upload(&bytes, &device.alloc(bytes.len(), "x")?)?;
        }
        assert!(sizes(sim, ResourceKind::Device).len() <= 200);
        assert!(sizes(sim, ResourceKind::Event).len() <= 32);
        assert!(sizes(sim, ResourceKind::Pinned).iter().sum::<usize>() <= 8 << 20);
        let buffer = device.alloc(4, "x")?;
        (0..10_000).try_for_each(|_| stream.memset(&buffer, 1))?;
        assert!(sim.pending_operations() < 4400);
        Ok(())
    });
}

#[test]
fn a_full_gpu_takes_back_what_finished_work_held_and_then_says_not_now_or_never() {
    on_sim(0, |sim| {
        sim.set_device_memory_bytes(8 << 20);
        let device = Device::cuda(0)?;
        let stream = device.stream(Queued)?;
        stream.memset(&device.alloc(6 << 20, "dropped")?, 1)?;
        // The simulator moves on only when it is polled, as each attempt does.
        let _kept = (0..100).find_map(|_| device.alloc(6 << 20, "kept").ok()).ok_or("stranded")?;
        let outcome = device.alloc(4 << 20, "x");
        assert!(matches!(
            outcome,
            Err(Error::OutOfMemory { requested_bytes: 0x40_0000, free_bytes: 0x20_0000 })
        ));
        assert!(matches!(device.alloc(9 << 20, "x"), Err(Error::TooLarge { .. })));
        let mut pages = device.reserve(16 << 20, "pages")?;
        assert!(matches!(pages.map(..4 << 20), Err(Error::OutOfMemory { .. })));
        assert!(matches!(pages.map(..), Err(Error::TooLarge { .. })));
        assert_eq!((pages.mapped_bytes(), device.memory_info()?.free_bytes), (0, 2 << 20));
        Ok(())
    });
}
