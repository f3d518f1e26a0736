//! One piece of work, with its arguments.

use infermem_device::{Access, Buffer};

use crate::{Arg, HostKernel, Intermediate, Scalar};

/// What a launch does.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Work<K> {
    /// Runs a kernel.
    Kernel(K),
    /// Copies from the start of argument 0 to the start of argument 1.
    Copy {
        /// How many bytes. No update changes it.
        len_bytes: usize,
    },
    /// Fills the start of argument 0 with argument 1, a `u8`.
    Memset {
        /// How many bytes. No update changes it.
        len_bytes: usize,
    },
}

/// Launch dimensions. A host kernel runs once whatever they are, and may read them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dims {
    /// The number of blocks along x, y and z.
    pub grid: [u32; 3],
    /// The number of threads of a block along x, y and z.
    pub block: [u32; 3],
    /// The dynamic shared memory of a block.
    pub shared_memory_bytes: u32,
}

impl Dims {
    /// A grid of blocks.
    pub const fn new(grid: [u32; 3], block: [u32; 3]) -> Self {
        Self { grid, block, shared_memory_bytes: 0 }
    }

    /// Gives each block dynamic shared memory.
    pub const fn with_shared_memory_bytes(self, shared_memory_bytes: u32) -> Self {
        Self { shared_memory_bytes, ..self }
    }
}

impl Default for Dims {
    /// One block of one thread.
    fn default() -> Self {
        Self::new([1; 3], [1; 3])
    }
}

/// A kernel with its arguments and dimensions, a copy or a memset. It keeps its buffers alive.
///
/// Buffers that are only read may overlap. A written one may overlap no other, so a kernel that
/// works in place takes that buffer once, as written.
///
/// ```
/// use infermem_graph::{HostKernel, Launch};
///
/// # let norm = HostKernel::new("norm", |_| Ok(()));
/// # let device = infermem_device::Device::host();
/// # let (weight, hidden) = (device.alloc(64, "weight")?, device.alloc(64, "hidden")?);
/// let launch = Launch::new(&norm).read(&weight).write(&hidden).scalar(1e-5f32);
/// assert_eq!(launch.args().len(), 3);
/// # Ok::<_, infermem_device::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Launch<K = HostKernel> {
    work: Work<K>,
    pub(crate) args: Vec<Arg>,
    pub(crate) dims: Dims,
    pub(crate) is_eager: bool,
}

impl<K> Launch<K> {
    /// A launch of `kernel` with no arguments yet.
    pub fn new(kernel: &K) -> Self
    where
        K: Clone,
    {
        Self::of(Work::Kernel(kernel.clone()))
    }

    /// Copies `src` to the start of `dst`, which may be longer. They are arguments 0 and 1.
    pub fn copy(src: &Buffer, dst: &Buffer) -> Self {
        Self::of(Work::Copy { len_bytes: src.len_bytes() }).read(src).write(dst)
    }

    /// Sets every byte of `dst` to `value`. They are arguments 0 and 1.
    pub fn memset(dst: &Buffer, value: u8) -> Self {
        Self::of(Work::Memset { len_bytes: dst.len_bytes() }).write(dst).scalar(value)
    }

    /// A launch with no arguments yet, such as a copy or a memset that will take an intermediate.
    pub fn of(work: Work<K>) -> Self {
        Self { work, args: Vec::new(), dims: Dims::default(), is_eager: false }
    }

    /// Appends a buffer that the kernel only reads.
    pub fn read(self, buffer: &Buffer) -> Self {
        self.arg(Arg::Buffer(buffer.clone(), Access::Read))
    }

    /// Appends a buffer that the kernel writes, and may read too.
    pub fn write(self, buffer: &Buffer) -> Self {
        self.arg(Arg::Buffer(buffer.clone(), Access::Write))
    }

    /// Appends an intermediate that an earlier launch has written.
    pub fn read_intermediate(self, intermediate: &Intermediate) -> Self {
        self.arg(Arg::Intermediate(intermediate.clone(), Access::Read))
    }

    /// Appends an intermediate that the kernel writes, and may read too.
    pub fn write_intermediate(self, intermediate: &Intermediate) -> Self {
        self.arg(Arg::Intermediate(intermediate.clone(), Access::Write))
    }

    /// Appends a struct that a CUDA kernel takes by value.
    pub fn bytes(self, bytes: &[u8]) -> Self {
        self.arg(Arg::Bytes(bytes.into()))
    }

    /// Appends a value.
    pub fn scalar(self, value: impl Into<Scalar>) -> Self {
        self.arg(Arg::Scalar(value.into()))
    }

    /// Appends any argument.
    pub fn arg(mut self, arg: Arg) -> Self {
        self.args.push(arg);
        self
    }

    /// Sets the launch dimensions.
    pub fn with_dims(self, dims: Dims) -> Self {
        Self { dims, ..self }
    }

    /// Keeps it out of every graph: it runs by itself, after the launches before it and before
    /// those after it.
    pub fn eager(self) -> Self {
        Self { is_eager: true, ..self }
    }

    /// What it does.
    pub fn work(&self) -> &Work<K> {
        &self.work
    }

    /// Its kernel, unless it is a copy or a memset.
    pub fn kernel(&self) -> Option<&K> {
        match &self.work {
            Work::Kernel(kernel) => Some(kernel),
            Work::Copy { .. } | Work::Memset { .. } => None,
        }
    }

    /// Its arguments.
    pub fn args(&self) -> &[Arg] {
        &self.args
    }

    /// Its launch dimensions.
    pub fn dims(&self) -> Dims {
        self.dims
    }

    /// The first argument, other than `arg` itself, that conflicts with `arg`.
    #[inline]
    pub(crate) fn conflict_with(&self, arg: &Arg) -> Option<usize> {
        self.args.iter().position(|own| !std::ptr::eq(own, arg) && own.conflicts_with(arg))
    }
}
