//! What every public type promises. These are checked as they compile.
//!
//! `Views` and `Capture` are left out: each belongs to the thread that made it.

fn is_shareable<T: Send + Sync + std::fmt::Debug>() {}

fn is_error<T: std::error::Error + Send + Sync + 'static>() {}

#[test]
fn public_types_are_send_sync_and_debug() {
    use infermem_device::*;

    is_shareable::<AllocEvent>();
    is_shareable::<AllocEvents>();
    is_shareable::<Allocation>();
    is_shareable::<Buffer>();
    is_shareable::<CopyPiece>();
    is_shareable::<CopyRange>();
    is_shareable::<Device>();
    is_shareable::<Event>();
    is_shareable::<Faulty>();
    is_shareable::<Hold>();
    is_shareable::<HostBackend>();
    is_shareable::<LeakReport>();
    is_shareable::<Limited>();
    is_shareable::<MemoryInfo>();
    is_shareable::<PitchedBuffer>();
    is_shareable::<Registration>();
    is_shareable::<Reservation>();
    is_shareable::<Stats>();
    is_shareable::<Stream>();
    is_shareable::<Tracked>();
    is_shareable::<TypedBuffer<f32>>();
    is_error::<Error>();
}

#[cfg(feature = "cuda")]
#[test]
fn cuda_types_are_send_sync_and_debug() {
    use infermem_device::cuda::*;

    is_shareable::<CudaBackend>();
    is_shareable::<Graph>();
    is_shareable::<GraphBuilder>();
    is_shareable::<GraphMemory>();
    is_shareable::<Kernel>();
    is_shareable::<KernelArg>();
    is_shareable::<KernelCall>();
    is_shareable::<Module>();
    is_shareable::<Node>();
    is_error::<DriverError>();
}
