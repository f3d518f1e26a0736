//! The way from a [`Device`] or a [`Stream`], through any wrappers, to this back end.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use super::CudaBackend;
use super::context::Context;
use super::lane::Lane;
use crate::backend::Op;
use crate::{Device, Error, Result, Stream};

const NOT_A_GPU: Error = Error::Unsupported { operation: "CUDA on this device" };

/// Work that only the CUDA back end understands, for a wrapper to pass on.
pub struct Command<'a>(pub(super) &'a mut dyn FnMut(&Lane) -> Result<()>);

impl fmt::Debug for Command<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Command")
    }
}

impl Device {
    pub(super) fn cuda_backend(&self) -> Result<&CudaBackend> {
        self.backend().as_cuda().ok_or(NOT_A_GPU)
    }

    pub(super) fn driver_context(&self) -> Result<&Arc<Context>> {
        Ok(&self.cuda_backend()?.memory.context)
    }
}

impl Stream {
    pub(super) fn on_lane<R>(&self, work: impl FnOnce(&Lane) -> Result<R>) -> Result<R> {
        let (mut work, mut output) = (Some(work), None);
        self.submit(Op::Cuda(Command(&mut |lane| {
            output = work.take().map(|work| work(lane)).transpose()?;
            Ok(())
        })))?;
        output.ok_or(NOT_A_GPU)
    }

    pub(crate) fn is_captured_by_cuda(&self) -> bool {
        self.device().backend().as_cuda().is_some_and(|cuda| {
            let captures = &cuda.memory.context.captures;
            let is_captured = |stream: *mut c_void| captures.with(stream.addr(), |_| ()).is_some();
            captures.is_any() && self.cuda_stream().is_some_and(is_captured)
        })
    }
}
