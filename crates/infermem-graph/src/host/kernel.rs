//! Kernels that are Rust functions.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use infermem_device::{BoxError, Error};

use crate::{Args, Work};

type Function = dyn Fn(&Args<'_>) -> Result<(), BoxError> + Send + Sync;

/// A Rust function that can be launched. Clones are cheap.
///
/// It gets its buffers as slices, so it needs no `unsafe`, and may hand them to other threads, as
/// rayon does. Its error or panic becomes a [`KernelError`].
///
/// ```
/// use infermem_graph::HostKernel;
///
/// let gather = HostKernel::new("gather", |args| {
///     let (table, ids, out): (&[f32], &[u32], &mut [f32]) = args.unpack()?;
///     for (out, &id) in out.iter_mut().zip(ids) {
///         *out = *table.get(id as usize).ok_or("the id is out of range")?;
///     }
///     Ok(())
/// });
/// assert_eq!(gather.name(), "gather");
/// ```
#[derive(Clone)]
pub struct HostKernel {
    name: Arc<str>,
    function: Arc<Function>,
}

impl HostKernel {
    /// Makes a kernel of `function`. The name appears in errors.
    pub fn new(
        name: &str,
        function: impl Fn(&Args<'_>) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), function: Arc::new(function) }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The kernel that does `work`. The executor has checked the lengths.
    pub(super) fn doing(work: &Work<Self>) -> Self {
        match *work {
            Work::Kernel(ref kernel) => kernel.clone(),
            Work::Copy { len_bytes } => Self::new("copy", move |args| {
                let (src, dst): (&[u8], &mut [u8]) = args.unpack()?;
                dst[..len_bytes].copy_from_slice(&src[..len_bytes]);
                Ok(())
            }),
            Work::Memset { len_bytes } => Self::new("memset", move |args| {
                let (dst, value): (&mut [u8], u8) = args.unpack()?;
                dst[..len_bytes].fill(value);
                Ok(())
            }),
        }
    }

    #[inline]
    pub(super) fn run(&self, launch: usize, args: &Args<'_>) -> Result<(), KernelError> {
        catch_unwind(AssertUnwindSafe(|| (self.function)(args)))
            .unwrap_or_else(|payload| Err(Error::from_panic(&*payload).into()))
            .map_err(|cause| KernelError { launch, kernel: Arc::clone(&self.name), cause })
    }
}

impl fmt::Debug for HostKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HostKernel").field(&self.name).finish()
    }
}

/// A host kernel returned an error or panicked.
#[derive(Debug, thiserror::Error)]
#[error("kernel `{kernel}` of launch {launch}: {cause}")]
#[non_exhaustive]
pub struct KernelError {
    /// The index of the launch in the recorded list.
    pub launch: usize,
    /// The kernel's name.
    pub kernel: Arc<str>,
    /// What went wrong.
    pub cause: BoxError,
}

impl KernelError {
    /// The kernel's failure behind a stream's error, if that is what it is.
    pub fn find(error: &Error) -> Option<&Self> {
        match error {
            Error::HostFunction(cause) => cause.downcast_ref(),
            _ => None,
        }
    }
}
