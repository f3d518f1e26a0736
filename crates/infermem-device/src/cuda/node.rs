//! One node of a graph: checking it, adding it and updating it.

use smallvec::SmallVec;

use super::abi::{copy_params, memset_params};
use super::driver::{Handle, call};
use super::keep_alive::{KeepAlive, MappableBuffers};
use super::kernel::{Kernel, KernelCall};
use super::progress::SyncPoint;
use super::raw_context::RawContext;
use crate::backend::MergedRanges;
use crate::{Buffer, CopyRange, Device, MemoryType, Result};

/// The work of one node of a [`Graph`](super::Graph).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Node<'a> {
    /// Launches a kernel.
    Kernel(KernelCall<'a>),
    /// Copies `src` to the start of `dst`, which may be longer. The bytes must not overlap.
    Copy {
        /// What is read.
        src: &'a Buffer,
        /// What is written.
        dst: &'a Buffer,
    },
    /// Sets every byte of `dst`.
    Memset {
        /// What is written.
        dst: &'a Buffer,
        /// The byte.
        value: u8,
    },
}

/// What no update may change. The driver has no copy or memset of zero bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Empty,
    Kernel,
    Copy(MemoryType, MemoryType),
    Memset(MemoryType),
}

impl<'a> Node<'a> {
    /// Fails if a stream of `device` would refuse the same work. It calls the driver only for a
    /// kernel that is given more threads or shared memory than ever before.
    pub fn check(&self, device: &Device) -> Result<()> {
        match *self {
            Self::Kernel(call) => {
                call.check(device)?;
                // SAFETY: the line above checked the call.
                call.check_resources(|| unsafe { self.try_out(&device.driver_context()?.raw) })
            }
            Self::Copy { src, dst } => {
                device.check_buffer(src)?;
                device.check_buffer(dst)?;
                MergedRanges::checked(src, dst, &[CopyRange::new(0, 0, src.len_bytes())]).map(drop)
            }
            Self::Memset { dst, .. } => device.check_buffer(dst),
        }
    }

    /// Has the driver validate the node, by adding it to a graph that never runs.
    ///
    /// # Safety
    ///
    /// The node has been checked.
    unsafe fn try_out(&self, raw_context: &RawContext) -> Result<()> {
        let mut graph = 0;
        // SAFETY: the caller has checked the node. The graph is live until it is destroyed here.
        unsafe {
            raw_context.enter(|driver| call!(driver, cuGraphCreate?(&mut graph, 0)))?;
            let added = self.add(raw_context, graph, &[]);
            raw_context.clean_up(|driver| call!(driver, cuGraphDestroy?(graph)));
            added.map(drop)
        }
    }

    pub(super) fn kind(&self) -> Kind {
        match self {
            Self::Kernel(_) => Kind::Kernel,
            Self::Copy { src, dst } if src.len_bytes() > 0 => {
                Kind::Copy(src.memory_type(), dst.memory_type())
            }
            Self::Memset { dst, .. } if dst.len_bytes() > 0 => Kind::Memset(dst.memory_type()),
            _ => Kind::Empty,
        }
    }

    fn buffers(&self) -> impl Iterator<Item = (&'a Buffer, bool)> {
        let (call, others) = match *self {
            Self::Kernel(call) => (Some(call), [None, None]),
            Self::Copy { src, dst } => (None, [Some((src, false)), Some((dst, true))]),
            Self::Memset { dst, .. } => (None, [None, Some((dst, true))]),
        };
        call.into_iter().flat_map(|call| call.buffers()).chain(others.into_iter().flatten())
    }

    /// # Safety
    ///
    /// The node has been checked, `graph` is live, and `before` are distinct nodes of it.
    pub(super) unsafe fn add(
        &self,
        raw_context: &RawContext,
        graph: Handle,
        before: &[Handle],
    ) -> Result<Handle> {
        let (mut handle, count, context) = (0, before.len(), raw_context.handle);
        let (node, before) =
            (&mut handle, if count == 0 { std::ptr::null() } else { before.as_ptr() });
        // SAFETY: the caller vouches for the node and the handles. The driver copies the parameters
        // before it returns.
        raw_context.enter(|driver| unsafe {
            match *self {
                _ if self.kind() == Kind::Empty => {
                    call!(driver, cuGraphAddEmptyNode?(node, graph, before, count))
                }
                Self::Kernel(call) => call.with_params(|params| {
                    if driver.cuGraphAddKernelNode_v2.is_some() {
                        call!(driver, cuGraphAddKernelNode_v2?(node, graph, before, count, params))
                    } else {
                        call!(driver, cuGraphAddKernelNode?(node, graph, before, count, params))
                    }
                }),
                Self::Copy { src, dst } => {
                    let copy = &copy_params(src, dst);
                    call!(driver, cuGraphAddMemcpyNode?(node, graph, before, count, copy, context))
                }
                Self::Memset { dst, value } => {
                    let set = &memset_params(dst, value);
                    call!(driver, cuGraphAddMemsetNode?(node, graph, before, count, set, context))
                }
            }
        })?;
        Ok(handle)
    }

    /// # Safety
    ///
    /// The node has been checked, and `node` is one of its kind in the graph that `exec` came from.
    pub(super) unsafe fn set(
        &self,
        raw_context: &RawContext,
        exec: Handle,
        node: Handle,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the node and the handles. The driver copies the parameters
        // before it returns.
        raw_context.enter_to_queue(|driver| unsafe {
            match *self {
                _ if self.kind() == Kind::Empty => Ok(()),
                Self::Kernel(call) => call.with_params(|params| {
                    if driver.cuGraphExecKernelNodeSetParams_v2.is_some() {
                        call!(driver, cuGraphExecKernelNodeSetParams_v2?(exec, node, params))
                    } else {
                        call!(driver, cuGraphExecKernelNodeSetParams?(exec, node, params))
                    }
                }),
                Self::Copy { src, dst } => {
                    let copy = &copy_params(src, dst);
                    call!(
                        driver,
                        cuGraphExecMemcpyNodeSetParams?(exec, node, copy, raw_context.handle)
                    )
                }
                Self::Memset { dst, value } => {
                    let set = &memset_params(dst, value);
                    call!(
                        driver,
                        cuGraphExecMemsetNodeSetParams?(exec, node, set, raw_context.handle)
                    )
                }
            }
        })
    }
}

/// A node of a graph, and the kernel and buffers that are bound to it now.
pub(super) struct BoundNode {
    pub(super) handle: Handle,
    pub(super) kind: Kind,
    kernel: Option<Kernel>,
    /// Updates change only the executable graph. The graph that it was made from keeps this kernel.
    _first_kernel: Option<Kernel>,
    buffers: SmallVec<[(Buffer, bool); 2]>,
}

impl BoundNode {
    pub(super) fn new(handle: Handle, node: &Node<'_>, mappable: &mut MappableBuffers) -> Self {
        let kernel = if let Node::Kernel(call) = node { Some(call.kernel.clone()) } else { None };
        let (kind, _first_kernel, buffers) = (node.kind(), kernel.clone(), SmallVec::new());
        let mut bound = Self { handle, kind, kernel, _first_kernel, buffers };
        bound.rebind(node, mappable, None);
        bound
    }

    /// Keeps alive what `node` uses. What that replaces lives until the launch `last` is done.
    pub(super) fn rebind(
        &mut self,
        node: &Node<'_>,
        mappable: &mut MappableBuffers,
        last: Option<&SyncPoint>,
    ) {
        if let (Node::Kernel(call), Some(kernel)) = (node, &mut self.kernel)
            && kernel != call.kernel
        {
            std::mem::replace(kernel, call.kernel.clone()).keep_alive().drop_after(last);
        }
        let let_go = |(buffer, writes): (Buffer, bool), mappable: &mut MappableBuffers| {
            mappable.remove(&buffer, writes);
            KeepAlive::from(buffer).drop_after(last);
        };
        let mut count = 0;
        for (buffer, writes) in node.buffers() {
            match self.buffers.get_mut(count) {
                Some(old) if old.0.shares_allocation(buffer) && old.1 == writes => {}
                Some(old) => {
                    mappable.add(buffer, writes);
                    let_go(std::mem::replace(old, (buffer.clone(), writes)), mappable);
                }
                None => {
                    mappable.add(buffer, writes);
                    self.buffers.push((buffer.clone(), writes));
                }
            }
            count += 1;
        }
        self.buffers.drain(count..).for_each(|old| let_go(old, mappable));
    }
}
