//! What a program holds in the driver.

/// An allocation or a handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resource {
    /// What it is.
    pub kind: ResourceKind,
    /// Its address, or the value of its handle.
    pub address: u64,
    /// Its size, or 0 if it is not memory.
    pub bytes: usize,
}

/// The kinds of [`Resource`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ResourceKind {
    /// From `cuMemAlloc` or `cuMemAllocPitch`.
    Device,
    /// From `cuMemAllocAsync` or `cuMemAllocFromPoolAsync`.
    Pooled,
    /// From `cuMemAllocManaged`.
    Managed,
    /// From `cuMemAllocHost` or `cuMemHostAlloc`.
    Pinned,
    /// From `cuMemHostRegister`.
    Registered,
    /// From `cuMemAddressReserve`.
    Reservation,
    /// From `cuMemCreate`.
    Physical,
    /// From `cuMemMap`.
    Mapping,
    /// From `cuCtxCreate` or `cuDevicePrimaryCtxRetain`.
    Context,
    /// From `cuStreamCreate`.
    Stream,
    /// From `cuEventCreate`.
    Event,
}

impl Resource {
    pub(crate) fn parse(line: &str) -> Option<Self> {
        use ResourceKind::*;
        let kinds = [
            Device,
            Pooled,
            Managed,
            Pinned,
            Registered,
            Reservation,
            Physical,
            Mapping,
            Context,
            Stream,
            Event,
        ];
        let mut words = line.split(' ');
        let name = words.next()?;
        Some(Self {
            kind: kinds.into_iter().find(|kind| format!("{kind:?}") == name)?,
            address: words.next()?.parse().ok()?,
            bytes: words.next()?.parse().ok()?,
        })
    }
}
