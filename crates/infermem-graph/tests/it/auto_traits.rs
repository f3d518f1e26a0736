//! What every public type promises. These are checked as they compile.
//!
//! `Args` is left out: it belongs to the thread that runs the kernel.

fn is_shareable<T: Send + Sync + std::fmt::Debug>() {}

fn is_error<T: std::error::Error + Send + Sync + 'static>() {}

#[test]
fn public_types_are_send_sync_and_debug() {
    use infermem_graph::*;

    is_shareable::<ArenaPlan>();
    is_shareable::<Arg>();
    is_shareable::<Changes>();
    is_shareable::<Edges>();
    is_shareable::<ExecutorBuilder<HostGraphs>>();
    is_shareable::<GraphBatchExecutor>();
    is_shareable::<HostInstance>();
    is_shareable::<Intermediate>();
    is_shareable::<Launch>();
    is_shareable::<Partition>();
    is_shareable::<Update>();
    is_shareable::<capture::Feed>();
    is_shareable::<capture::GraphCache<u32, u32>>();
    is_shareable::<capture::GraphCacheBuilder<u32, u32>>();
    is_shareable::<capture::Input<f32>>();
    is_shareable::<capture::Output<u32>>();
    is_shareable::<capture::Pass>();
    is_shareable::<plan::Lifetime>();
    is_shareable::<plan::Plan>();
    is_error::<ArgError>();
    is_error::<Error>();
    is_error::<KernelError>();
    is_error::<capture::Error>();
    is_error::<plan::Error>();
}

#[cfg(feature = "cuda")]
#[test]
fn cuda_types_are_send_sync_and_debug() {
    use infermem_graph::{CudaGraphs, GraphBatchExecutor};

    is_shareable::<GraphBatchExecutor<CudaGraphs>>();
}
