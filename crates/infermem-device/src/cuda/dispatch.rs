//! The way from a [`Device`] or a [`Stream`], through any wrappers, to this back end.

use std::sync::Arc;

use super::backend::{Command, CudaBackend};
use super::context::Context;
use super::stream::GpuStream;
use crate::backend::Op;
use crate::{Device, Error, Result, Stream};

const NOT_A_GPU: Error = Error::Unsupported { operation: "CUDA on this device" };

impl Device {
    pub(super) fn cuda_backend(&self) -> Result<&CudaBackend> {
        self.backend().as_cuda().ok_or(NOT_A_GPU)
    }

    pub(super) fn driver_context(&self) -> Result<&Arc<Context>> {
        Ok(&self.cuda_backend()?.memory.context)
    }
}

impl Stream {
    /// Runs `work` on the back end's own stream. It travels as an operation, so that wrappers see it.
    pub(super) fn with_gpu_stream<R>(
        &self,
        work: impl FnOnce(&GpuStream) -> Result<R>,
    ) -> Result<R> {
        let (mut work, mut output) = (Some(work), None);
        self.submit(Op::Cuda(Command(&mut |stream| {
            output = work.take().map(|work| work(stream)).transpose()?;
            Ok(())
        })))?;
        output.ok_or(NOT_A_GPU)
    }
}
