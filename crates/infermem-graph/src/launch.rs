//! A kernel with its arguments.

use std::fmt;

use infermem_device::{Access, Buffer};

use crate::{HostKernel, Scalar};

/// The most arguments that one launch may have.
pub const MAX_ARGS: usize = 64;

/// One argument of a launch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Arg {
    /// A buffer, and whether the kernel writes it.
    Buffer(Buffer, Access),
    /// A value.
    Scalar(Scalar),
}

impl Arg {
    /// What kind of argument it is.
    pub fn kind(&self) -> ArgKind {
        match self {
            Self::Buffer(..) => ArgKind::Buffer,
            Self::Scalar(scalar) => ArgKind::Scalar(scalar.type_name()),
        }
    }

    /// Its buffer and access, if it is a buffer.
    #[inline]
    pub fn as_buffer(&self) -> Option<(&Buffer, Access)> {
        match self {
            Self::Buffer(buffer, access) => Some((buffer, *access)),
            Self::Scalar(_) => None,
        }
    }
}

/// The kind of an argument, which no update can change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ArgKind {
    /// A buffer.
    Buffer,
    /// A scalar of the Rust type with this name.
    Scalar(&'static str),
}

impl fmt::Display for ArgKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Buffer => f.write_str("a buffer"),
            Self::Scalar(type_name) => write!(f, "a scalar of type {type_name}"),
        }
    }
}

/// Launch dimensions. A host kernel runs once whatever they are, and may read them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dims {
    /// The number of blocks along x, y and z.
    pub grid: [u32; 3],
    /// The number of threads of a block along x, y and z.
    pub block: [u32; 3],
}

impl Dims {
    /// A grid of blocks.
    pub const fn new(grid: [u32; 3], block: [u32; 3]) -> Self {
        Self { grid, block }
    }
}

impl Default for Dims {
    /// One block of one thread.
    fn default() -> Self {
        Self::new([1; 3], [1; 3])
    }
}

/// A kernel, its arguments in order, and its launch dimensions. It keeps its buffers alive.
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
    kernel: K,
    pub(crate) args: Vec<Arg>,
    pub(crate) dims: Dims,
}

impl<K: Clone> Launch<K> {
    /// A launch of `kernel` with no arguments yet.
    pub fn new(kernel: &K) -> Self {
        Self { kernel: kernel.clone(), args: Vec::new(), dims: Dims::default() }
    }
}

impl<K> Launch<K> {
    /// Appends a buffer that the kernel only reads.
    pub fn read(self, buffer: &Buffer) -> Self {
        self.arg(Arg::Buffer(buffer.clone(), Access::Read))
    }

    /// Appends a buffer that the kernel writes, and may read too.
    pub fn write(self, buffer: &Buffer) -> Self {
        self.arg(Arg::Buffer(buffer.clone(), Access::Write))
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

    /// Its kernel.
    pub fn kernel(&self) -> &K {
        &self.kernel
    }

    /// Its arguments.
    pub fn args(&self) -> &[Arg] {
        &self.args
    }

    /// Its launch dimensions.
    pub fn dims(&self) -> Dims {
        self.dims
    }

    /// The positions of a pair that overlaps with one side written, if `position` is in one.
    pub(crate) fn alias_of(&self, position: usize) -> Option<(usize, usize)> {
        let (buffer, access) = self.args[position].as_buffer()?;
        let other = (0..self.args.len()).filter(|&other| other != position).find(|&other| {
            self.args[other].as_buffer().is_some_and(|(other, other_access)| {
                (access == Access::Write || other_access == Access::Write) && buffer.overlaps(other)
            })
        })?;
        Some((other.min(position), other.max(position)))
    }
}
