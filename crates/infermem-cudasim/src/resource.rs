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

macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident,)*) => {
        /// The kinds of [`Resource`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum ResourceKind {
            $($(#[$doc])* $kind,)*
        }

        impl ResourceKind {
            fn named(name: &str) -> Option<Self> {
                match name {
                    $(stringify!($kind) => Some(Self::$kind),)*
                    _ => None,
                }
            }
        }
    };
}

kinds! {
    /// From `cuMemAlloc` or `cuMemAllocPitch`.
    Device,
    /// From `cuMemAllocAsync` or `cuMemAllocFromPoolAsync`.
    Pooled,
    /// From the launch of a graph with an allocation node, until it is freed.
    GraphMemory,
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
    /// From `cuModuleLoadData`.
    Module,
    /// From `cuGraphCreate`, or from a capture whether or not it has ended.
    Graph,
    /// From `cuGraphInstantiateWithFlags`.
    GraphInstance,
}

impl Resource {
    pub(crate) fn parse(line: &str) -> Option<Self> {
        let mut words = line.split(' ');
        Some(Self {
            kind: ResourceKind::named(words.next()?)?,
            address: words.next()?.parse().ok()?,
            bytes: words.next()?.parse().ok()?,
        })
    }
}
