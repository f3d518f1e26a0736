//! Plain descriptions of memory.

use std::fmt;
use std::sync::Arc;

/// Every allocation starts at a multiple of this.
pub const ALIGNMENT_BYTES: usize = 256;

/// How an operation uses a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// It only reads.
    Read,
    /// It writes, and may read too.
    Write,
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Read => "read",
            Self::Write => "write",
        })
    }
}

/// Which allocator of the device serves a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AllocKind {
    /// The device's own memory.
    Ordinary,
    /// Host memory that the device copies to and from directly.
    Pinned,
    /// Memory that migrates between the device and the host.
    Managed,
    /// The device's own memory, in rows that the back end pads to a pitch of its choice.
    Pitched {
        /// The useful bytes of a row.
        width_bytes: usize,
        /// The number of rows.
        height: usize,
    },
    /// One page of the device's own memory, mapped into a
    /// [reserved](crate::backend::Backend::reserve) range. Freeing it unmaps it.
    Page {
        /// Where it goes: the start of a page that is reserved and not mapped.
        address: usize,
    },
}

/// What kind of hardware a device is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// The CPU and its memory.
    Host,
    /// An NVIDIA GPU.
    Cuda,
    /// An AMD GPU, whose [back end](crate::backend) is in another crate.
    Rocm,
    /// An Apple GPU, whose back end is in another crate.
    Metal,
    /// Any other accelerator.
    Other,
}

impl DeviceKind {
    /// The type of the memory that an allocator of such a device gives.
    pub fn memory_type(self, kind: AllocKind) -> MemoryType {
        match (self, kind) {
            (_, AllocKind::Pinned) => MemoryType::HostPinned,
            (Self::Host, AllocKind::Managed) => MemoryType::HostManaged,
            (Self::Host, _) => MemoryType::Host,
            (Self::Cuda, AllocKind::Managed) => MemoryType::CudaManaged,
            (Self::Cuda, _) => MemoryType::Cuda,
            (Self::Rocm | Self::Metal | Self::Other, AllocKind::Managed) => {
                MemoryType::DeviceManaged
            }
            (Self::Rocm | Self::Metal | Self::Other, _) => MemoryType::Device,
        }
    }
}

/// Where an allocation lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryType {
    /// Ordinary memory of the host device.
    Host,
    /// Host memory that a device copies to and from directly.
    HostPinned,
    /// Managed memory of the host device.
    HostManaged,
    /// Ordinary memory of an NVIDIA GPU.
    Cuda,
    /// Memory that migrates between an NVIDIA GPU and the host.
    CudaManaged,
    /// Ordinary memory of any other accelerator.
    Device,
    /// Memory that migrates between any other accelerator and the host.
    DeviceManaged,
}

impl MemoryType {
    /// The type's name, such as `cuda_managed`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::HostPinned => "host_pinned",
            Self::HostManaged => "host_managed",
            Self::Cuda => "cuda",
            Self::CudaManaged => "cuda_managed",
            Self::Device => "device",
            Self::DeviceManaged => "device_managed",
        }
    }
}

impl fmt::Display for MemoryType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// How much memory a device has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// What could be allocated now.
    pub free_bytes: usize,
    /// What the device has in all.
    pub total_bytes: usize,
}

impl MemoryInfo {
    /// Describes a device with `free_bytes` left of `total_bytes`.
    pub const fn new(free_bytes: usize, total_bytes: usize) -> Self {
        Self { free_bytes, total_bytes }
    }
}

/// The record of one allocation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Allocation {
    /// The address of the first byte.
    pub address: usize,
    /// The bytes asked for: width × height if the allocation is pitched.
    pub size_bytes: usize,
    /// The bytes really taken, padding included: at least pitch × height if it is pitched.
    pub reserved_bytes: usize,
    /// The distance between rows, if it is pitched.
    pub pitch_bytes: Option<usize>,
    /// Where it lives.
    pub memory_type: MemoryType,
    /// Whether it is a page of a [`Reservation`](crate::Reservation).
    pub is_page: bool,
    /// What it is for.
    pub label: Arc<str>,
}

impl Allocation {
    /// A record with no padding and no pitch. Set those fields afterwards where they apply.
    pub fn new(address: usize, size_bytes: usize, memory_type: MemoryType, label: &str) -> Self {
        let (reserved_bytes, label) = (size_bytes, label.into());
        Self {
            address,
            size_bytes,
            reserved_bytes,
            pitch_bytes: None,
            memory_type,
            is_page: false,
            label,
        }
    }
}
