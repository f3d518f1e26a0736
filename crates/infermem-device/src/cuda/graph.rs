//! Graphs: building, updating and launching them.
//!
//! A graph keeps alive what its nodes use, so a launch clones nothing. It only notes its place in
//! the stream. If the graph is then dropped, or a node is given other buffers, what the launch still
//! needs is handed to that stream, which drops it when the launch is done.

use std::sync::Arc;
use std::{fmt, iter, mem};

use super::context::Context;
use super::driver::{Handle, call};
use super::keep_alive::{KeepAlive, MappableBuffers};
use super::node::{BoundNode, Node};
use super::progress::SyncPoint;
use crate::backend::deferred;
use crate::{Device, Error, Result, Stream};

/// All that a launch needs until it is done.
pub(super) struct GraphResources {
    pub(super) graph: Handle,
    exec: Handle,
    /// What each launch allocates and does not free.
    pub(super) leftovers: Vec<u64>,
    pub(super) is_launched: bool,
    nodes: Vec<BoundNode>,
    pub(super) mappable: MappableBuffers,
    pub(super) keep_alive: Vec<KeepAlive>,
    // Dropped last, because the other fields are released in this context.
    pub(super) context: Arc<Context>,
}

impl GraphResources {
    pub(super) fn new(context: &Arc<Context>) -> Self {
        let (graph, exec, leftovers, is_launched, nodes, mappable, keep_alive) = Default::default();
        let context = Arc::clone(context);
        Self { graph, exec, leftovers, is_launched, nodes, mappable, keep_alive, context }
    }

    pub(super) fn instantiate(mut self, device: Device, flags: u64) -> Result<Graph> {
        let mut exec = 0;
        // SAFETY: the graph is live.
        self.context.raw.enter(|driver| unsafe {
            call!(driver, cuGraphInstantiateWithFlags?(&mut exec, self.graph, flags))
        })?;
        self.exec = exec;
        Ok(Graph { resources: self, last: None, device })
    }
}

impl Drop for GraphResources {
    fn drop(&mut self) {
        if self.graph == 0 {
            return;
        }
        let (context, graph, exec) = (Arc::clone(&self.context), self.graph, self.exec);
        let leftovers = if self.is_launched { mem::take(&mut self.leftovers) } else { Vec::new() };
        // SAFETY: the graph owns these handles and addresses. Its stream kept it alive until its
        // last launch was done.
        deferred::release(move || unsafe {
            // An engine's later work may still read the leftovers, and freeing them does not wait.
            if !leftovers.is_empty() {
                context.raw.clean_up(|driver| call!(driver, cuCtxSynchronize()));
            }
            for address in leftovers {
                context.raw.clean_up(|driver| call!(driver, cuMemFree_v2(address)));
            }
            if exec != 0 {
                context.raw.clean_up(|driver| call!(driver, cuGraphExecDestroy?(exec)));
            }
            context.raw.clean_up(|driver| call!(driver, cuGraphDestroy?(graph)));
        });
    }
}

/// A [`Graph`] that is being built from nodes and edges.
pub struct GraphBuilder {
    resources: GraphResources,
    device: Device,
}

impl GraphBuilder {
    /// Adds a node that waits for the earlier nodes `before`, and returns its number: 0, then 1
    /// and so on.
    ///
    /// # Safety
    ///
    /// For a kernel, as for [`Stream::launch_kernel`], at every launch of the graph.
    pub unsafe fn add(
        &mut self,
        node: Node<'_>,
        before: impl IntoIterator<Item = usize>,
    ) -> Result<usize> {
        node.check(&self.device)?;
        let resources = &mut self.resources;
        let handles = before.into_iter().map(|index| Ok(find(&mut resources.nodes, index)?.handle));
        let mut before = handles.collect::<Result<Vec<_>>>()?;
        before.sort_unstable();
        before.dedup();
        // SAFETY: the node is checked, and the handles are distinct nodes of this graph.
        let handle = unsafe { node.add(&resources.context.raw, resources.graph, &before) }?;
        resources.nodes.push(BoundNode::new(handle, &node, &mut resources.mappable));
        Ok(resources.nodes.len() - 1)
    }

    /// Makes it ready to launch.
    pub fn build(self) -> Result<Graph> {
        self.resources.instantiate(self.device, 0)
    }
}

/// Work that one call puts on a stream, from a [builder](Self::builder) or a
/// [capture](Stream::begin_capture).
///
/// It keeps its kernels and buffers alive. If it is dropped while a launch is queued, the stream
/// takes it over until that is done.
///
/// ```no_run
/// use infermem_device::cuda::{Graph, Node};
/// use infermem_device::{Device, StreamMode};
///
/// let device = Device::cuda(0)?;
/// let stream = device.stream(StreamMode::Queued)?;
/// let (a, b) = (device.alloc(64, "a")?, device.alloc(64, "b")?);
/// let mut builder = Graph::builder(&device)?;
/// // SAFETY: there is no kernel.
/// unsafe {
///     let fill = builder.add(Node::Memset { dst: &a, value: 1 }, [])?;
///     builder.add(Node::Copy { src: &a, dst: &b }, [fill])?;
///     let mut graph = builder.build()?;
///     graph.launch(&stream)?;
///     graph.update(fill, Node::Memset { dst: &a, value: 2 })?;
///     graph.launch(&stream)?;
/// }
/// # Ok::<_, infermem_device::Error>(())
/// ```
pub struct Graph {
    pub(super) resources: GraphResources,
    /// The latest launch. The driver runs it after all the earlier ones, whatever their streams.
    last: Option<SyncPoint>,
    device: Device,
}

impl Graph {
    /// Starts an empty graph on a GPU.
    pub fn builder(device: &Device) -> Result<GraphBuilder> {
        let (mut resources, mut graph) = (GraphResources::new(device.driver_context()?), 0);
        let raw_context = &resources.context.raw;
        // SAFETY: the pointer is to a local.
        raw_context.enter(|driver| unsafe { call!(driver, cuGraphCreate?(&mut graph, 0)) })?;
        resources.graph = graph;
        Ok(GraphBuilder { resources, device: device.clone() })
    }

    /// Puts it on a stream, behind its own earlier launches. The cost in our code follows the
    /// number of pinned allocations that it uses, and not its size. Up to 64 cost no heap allocation.
    pub fn launch(&mut self, stream: &Stream) -> Result<()> {
        if *stream.device() != self.device {
            return Err(Error::ForeignGraph);
        }
        let GraphResources { exec, mappable, is_launched, .. } = &mut self.resources;
        stream.with_gpu_stream(|gpu_stream| {
            gpu_stream.refuse_capture("launching a graph")?;
            let outcome =
                gpu_stream.run_using(mappable.iter(), iter::empty(), 1, false, |driver, queue| {
                    // SAFETY: the graph and the stream are live. Whatever the graph uses is kept
                    // alive until the launch in `self.last` is done.
                    unsafe { call!(driver, cuGraphLaunch?(*exec, gpu_stream.handle)) }?;
                    (self.last, *is_launched) = (Some(gpu_stream.point(queue.last + 1)), true);
                    Ok(())
                });
            gpu_stream.retire(false);
            outcome
        })
    }

    /// Replaces a node that was [added](GraphBuilder::add) with one of the same kind, in one call
    /// of the driver. Launches that are queued are not affected, and keep the old buffers alive.
    ///
    /// A copy or memset keeps its types of memory, and the driver may refuse another length or
    /// another kind of allocation. After an error the node is as it was.
    ///
    /// # Safety
    ///
    /// For a kernel, as for [`Stream::launch_kernel`], at every later launch of the graph.
    pub unsafe fn update(&mut self, index: usize, node: Node<'_>) -> Result<()> {
        let resources = &mut self.resources;
        let bound = find(&mut resources.nodes, index)?;
        node.check(&self.device)?;
        if node.kind() != bound.kind {
            let operation = "changing a node's kind, its type of memory or whether it is empty";
            return Err(Error::Unsupported { operation });
        }
        // SAFETY: the node was checked above, and has the kind of the one that it replaces.
        unsafe { node.set(&resources.context.raw, resources.exec, bound.handle) }?;
        bound.rebind(&node, &mut resources.mappable, self.last.as_ref());
        Ok(())
    }

    /// The addresses that captured code allocated in stream order and did not free. Each launch
    /// allocates them afresh, and dropping the graph waits for the GPU and frees them.
    pub fn leftover_addresses(&self) -> impl ExactSizeIterator<Item = usize> {
        self.resources.leftovers.iter().map(|&address| address as usize)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let none = GraphResources::new(&self.resources.context);
        KeepAlive::other(mem::replace(&mut self.resources, none)).drop_after(self.last.as_ref());
    }
}

fn find(nodes: &mut [BoundNode], index: usize) -> Result<&mut BoundNode> {
    let num_nodes = nodes.len();
    nodes.get_mut(index).ok_or(Error::NoSuchNode { index, num_nodes })
}

impl fmt::Debug for GraphBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphBuilder").field("device", &self.device).finish_non_exhaustive()
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("device", &self.device).finish_non_exhaustive()
    }
}
