//! Kernels, their arguments, and launching one by itself.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::{fmt, ptr};

use cudarc::driver::{CudaFunction, sys};
use smallvec::SmallVec;

use super::abi::KernelParams;
use super::driver::{self, Driver, Handle, call};
use super::keep_alive::KeepAlive;
use super::raw_context::EngineOwned;
use crate::{Access, Buffer, Device, Element, Error, Result, Stream};

/// The limits of every GPU that CUDA 11.4 supports, and of all since.
const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
const MAX_THREADS: u32 = 1024;

/// A kernel with no more arguments than this is launched and updated with no heap allocation.
///
/// Code that must not allocate in a step can assert its kernels against it. It may grow, and will
/// not shrink.
pub const INLINE_ARGS: usize = 64;

struct Function {
    // Dropped before the device, because the module is unloaded in the device's context.
    _owner: Box<dyn Send + Sync>,
    device: Device,
    handle: Handle,
    name: Arc<str>,
    /// The size of each parameter, if the driver can tell.
    params_bytes: Option<Box<[usize]>>,
    /// The most threads, and bytes of shared memory, that the driver has allowed a block of it.
    allowed: [AtomicU32; 2],
}

/// A function on a GPU, and whatever keeps it loaded. Clones are the same kernel.
///
/// ```no_run
/// use infermem_device::cuda::{KernelArg, KernelCall, Module};
/// use infermem_device::{Access, Device, StreamMode};
/// # let ptx = "";
///
/// let device = Device::cuda(0)?;
/// let (stream, x) = (device.stream(StreamMode::Queued)?, device.alloc(128, "x")?);
/// let scale = Module::from_ptx(&device, ptx)?.kernel("scale")?;
/// let args = [KernelArg::Buffer(&x, Access::Write), KernelArg::value(&0.5f32)];
/// // SAFETY: each of the 32 threads scales one `f32` of `x`.
/// unsafe { stream.launch_kernel(KernelCall::new(&scale, [1, 1, 1], [32, 1, 1], &args)) }?;
/// # Ok::<_, infermem_device::Error>(())
/// ```
#[derive(Clone)]
pub struct Kernel(Arc<Function>);

impl Kernel {
    /// An engine's function, whose module it keeps loaded. `name` is for errors.
    ///
    /// # Safety
    ///
    /// The function is of `device`'s context, which cudarc does not tell.
    pub unsafe fn from_cudarc(
        device: &Device,
        name: &str,
        function: &CudaFunction,
    ) -> Result<Self> {
        // SAFETY: the caller passes a function of this context, and a clone keeps its module loaded.
        unsafe { Self::from_raw(device, name, function.cu_function().cast(), function.clone()) }
    }

    /// An engine's `CUfunction`. `owner` is dropped once no clone, graph or queued work uses it.
    ///
    /// # Safety
    ///
    /// `function` is null, which is an error, or a function of `device`'s context until `owner` is
    /// dropped.
    pub unsafe fn from_raw(
        device: &Device,
        name: &str,
        function: *mut c_void,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        let owner = EngineOwned(device.driver_context()?.raw, Some(owner));
        if function.is_null() {
            return Err(Error::Unsupported { operation: "borrowing a null function" });
        }
        // SAFETY: the function is not null, so it is of this context, and `owner` keeps it loaded.
        unsafe { Self::new(device, name, function.expose_provenance(), Box::new(owner)) }
    }

    /// # Safety
    ///
    /// `handle` is a function of `device`'s context until `owner` is dropped.
    pub(super) unsafe fn new(
        device: &Device,
        name: &str,
        handle: Handle,
        owner: Box<dyn Send + Sync>,
    ) -> Result<Self> {
        let params_bytes = device.driver_context()?.raw.enter(|driver| {
            let Some(query) = driver.cuFuncGetParamInfo else { return Ok(None) };
            let (mut sizes, mut size) = (Vec::new(), 0);
            loop {
                // SAFETY: the function is live. An index past its last parameter is refused.
                match unsafe { query(handle, sizes.len(), &mut 0, &mut size) } {
                    driver::INVALID_VALUE => return Ok(Some(sizes.into())),
                    driver::NOT_SUPPORTED | driver::NEEDS_NEWER_DRIVER => return Ok(None),
                    code => driver.check("cuFuncGetParamInfo", code)?,
                }
                sizes.push(size);
            }
        })?;
        let (device, name, allowed) = (device.clone(), name.into(), Default::default());
        Ok(Self(Arc::new(Function { _owner: owner, device, handle, name, params_bytes, allowed })))
    }

    /// The name that it was loaded or borrowed under.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub(super) fn keep_alive(&self) -> KeepAlive {
        KeepAlive::Other { _keep_alive: Arc::clone(&self.0) as _ }
    }
}

impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Kernel {}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kernel").field(&self.name()).finish()
    }
}

/// What one parameter of a kernel is given.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum KernelArg<'a> {
    /// The address of a buffer, which the launch keeps alive.
    Buffer(&'a Buffer, Access),
    /// A number or a structure, by value.
    Bytes(&'a [u8]),
}

impl<'a> KernelArg<'a> {
    /// A number.
    pub fn value<T: Element>(value: &'a T) -> Self {
        Self::Bytes(bytemuck::bytes_of(value))
    }
}

/// A kernel with its dimensions and arguments.
#[derive(Clone, Copy, Debug)]
pub struct KernelCall<'a> {
    pub(super) kernel: &'a Kernel,
    grid: [u32; 3],
    block: [u32; 3],
    shared_memory_bytes: u32,
    args: &'a [KernelArg<'a>],
}

impl<'a> KernelCall<'a> {
    /// With `grid` blocks of `block` threads, and no dynamic shared memory.
    pub fn new(
        kernel: &'a Kernel,
        grid: [u32; 3],
        block: [u32; 3],
        args: &'a [KernelArg<'a>],
    ) -> Self {
        Self { kernel, grid, block, shared_memory_bytes: 0, args }
    }

    /// Gives each block dynamic shared memory.
    #[must_use]
    pub fn with_shared_memory_bytes(self, shared_memory_bytes: u32) -> Self {
        Self { shared_memory_bytes, ..self }
    }

    /// Fails if it names what is not `device`'s, or no GPU takes its dimensions. From CUDA 12.4,
    /// it also fails unless the arguments have the number and sizes of the kernel's parameters.
    pub fn check(&self, device: &Device) -> Result<()> {
        let (function, Self { grid, block, args, .. }) = (&*self.kernel.0, *self);
        let kernel = || Arc::clone(&function.name);
        if function.device != *device {
            return Err(Error::ForeignKernel { kernel: kernel() });
        }
        self.buffers().try_for_each(|(buffer, _)| device.check_buffer(buffer))?;
        let fits = |dims: [u32; 3], max: [u32; 3]| (0..3).all(|i| (1..=max[i]).contains(&dims[i]));
        if !fits(grid, MAX_GRID)
            || !fits(block, MAX_BLOCK)
            || block.iter().product::<u32>() > MAX_THREADS
        {
            return Err(Error::BadDims { kernel: kernel(), grid, block });
        }
        let Some(params_bytes) = &function.params_bytes else { return Ok(()) };
        let (num_params, num_args) = (params_bytes.len(), args.len());
        if num_args != num_params {
            return Err(Error::ArgCount { kernel: kernel(), num_params, num_args });
        }
        for (index, (arg, &param_bytes)) in args.iter().zip(params_bytes).enumerate() {
            let arg_bytes = match arg {
                KernelArg::Buffer(..) => size_of::<u64>(),
                KernelArg::Bytes(bytes) => bytes.len(),
            };
            if arg_bytes != param_bytes {
                return Err(Error::ArgSize { kernel: kernel(), index, param_bytes, arg_bytes });
            }
        }
        Ok(())
    }

    /// Calls `ask` if a block needs more than has been allowed so far. Those limits depend on the
    /// GPU, the kernel's registers and attributes that an engine may raise.
    pub(super) fn check_resources(&self, ask: impl FnOnce() -> Result<()>) -> Result<()> {
        let needs = [self.block.iter().product(), self.shared_memory_bytes];
        let pairs = self.kernel.0.allowed.iter().zip(needs);
        if pairs.clone().any(|(allowed, need)| need > allowed.load(Relaxed)) {
            ask()?;
            pairs.for_each(|(allowed, need)| _ = allowed.fetch_max(need, Relaxed));
        }
        Ok(())
    }

    /// Its buffers, each with whether it is written.
    pub(super) fn buffers(&self) -> impl Iterator<Item = (&'a Buffer, bool)> + use<'a> {
        self.args.iter().filter_map(|arg| match *arg {
            KernelArg::Buffer(buffer, access) => Some((buffer, access == Access::Write)),
            KernelArg::Bytes(_) => None,
        })
    }

    /// Lends it in the driver's form. The driver copies the values before it returns.
    pub(super) fn with_params<R>(&self, work: impl FnOnce(&KernelParams) -> R) -> R {
        let (mut addresses, mut args) =
            (SmallVec::<[u64; INLINE_ARGS]>::new(), SmallVec::<[_; INLINE_ARGS]>::new());
        addresses.extend(self.buffers().map(|(buffer, _)| buffer.address() as u64));
        let mut addresses = addresses.iter();
        args.extend(self.args.iter().filter_map(|arg| match arg {
            KernelArg::Buffer(..) => addresses.next().map(|at| ptr::from_ref(at).cast()),
            KernelArg::Bytes(bytes) => Some(bytes.as_ptr()),
        }));
        let v1 = sys::CUDA_KERNEL_NODE_PARAMS_v1 {
            func: ptr::with_exposed_provenance_mut(self.kernel.0.handle),
            gridDimX: self.grid[0],
            gridDimY: self.grid[1],
            gridDimZ: self.grid[2],
            blockDimX: self.block[0],
            blockDimY: self.block[1],
            blockDimZ: self.block[2],
            sharedMemBytes: self.shared_memory_bytes,
            kernelParams: if args.is_empty() { ptr::null_mut() } else { args.as_mut_ptr().cast() },
            extra: ptr::null_mut(),
        };
        work(&KernelParams { v1, unused: [0; 2] })
    }

    /// # Safety
    ///
    /// As for [`Stream::launch_kernel`]. The context is current, and the stream is live.
    unsafe fn launch(&self, driver: &Driver, stream: Handle) -> Result<()> {
        self.with_params(|params| {
            let (function, shared) = (self.kernel.0.handle, self.shared_memory_bytes);
            let args = params.v1.kernelParams;
            let ([x, y, z], [i, j, k]) = (self.grid, self.block);
            // SAFETY: the caller has made the context current, and vouches for the arguments.
            unsafe {
                call!(driver, cuLaunchKernel?(function, x, y, z, i, j, k, shared, stream, args, 0))
            }
        })
    }
}

impl Stream {
    /// Launches a kernel, and keeps it and its buffers alive until it is done.
    ///
    /// # Safety
    ///
    /// - The arguments have the number, sizes and meanings of the kernel's parameters.
    /// - With them and these dimensions, the kernel stays inside each buffer, and writes only
    ///   those passed with [`Access::Write`].
    /// - Any other memory that it reaches stays valid, and is not viewed, until it is done.
    pub unsafe fn launch_kernel(&self, call: KernelCall<'_>) -> Result<()> {
        call.check(self.device())?;
        let mut touched = SmallVec::<[_; INLINE_ARGS]>::new();
        touched.extend(call.buffers());
        self.with_gpu_stream(|stream| {
            // SAFETY: the caller vouches for the arguments. The stream, or the graph that it is
            // captured into, keeps the kernel and the buffers alive.
            stream.run_or_capture(&touched, Some(call.kernel.keep_alive()), |driver, _| unsafe {
                call.launch(driver, stream.handle)
            })
        })
    }
}
