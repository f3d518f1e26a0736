//! The executor's back end for NVIDIA GPUs.

#![allow(unsafe_code)]

mod node;

use infermem_device::cuda::{DriverError, Graph, Kernel, Node};
use infermem_device::{Buffer, Error, Result, Stream};

use self::node::with_node;
use crate::{Changes, Edges, GraphBackend, Launch, Work};

const CUDA_ERROR_INVALID_VALUE: u32 = 1;

/// The back end that replays launches of CUDA [`Kernel`]s, copies and memsets as CUDA graphs.
///
/// ```no_run
/// use infermem_device::{Device, StreamMode, cuda::Module};
/// use infermem_graph::{CudaGraphs, Dims, GraphBatchExecutor, Launch, Update};
/// # let ptx = "";
///
/// let device = Device::cuda(0)?;
/// let stream = device.stream(StreamMode::Queued)?;
/// let add = Module::from_ptx(&device, ptx)?.kernel("add")?;
/// let (x, y) = (device.alloc(1024, "x")?, device.alloc(1024, "y")?);
///
/// let dims = Dims::new([1, 1, 1], [256, 1, 1]);
/// let launches = vec![
///     Launch::memset(&y, 0),
///     Launch::new(&add).read(&x).write(&y).scalar(256u32).with_dims(dims),
/// ];
/// // SAFETY: `add` reaches the first `n` floats of its buffers, and `n` is never above 256.
/// let mut step = GraphBatchExecutor::new(unsafe { CudaGraphs::new(&stream) }, launches)?;
/// step.execute([])?;
/// step.execute([Update::scalar(1, 2, 100u32)])?; // one call of the driver, then the launch
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct CudaGraphs {
    stream: Stream,
}

impl CudaGraphs {
    /// A back end that launches its graphs on `stream`, which is a GPU's.
    ///
    /// # Safety
    ///
    /// Nothing can check a kernel's code. So the caller promises this of every kernel launch that
    /// the back end is given, as it was recorded and after each later [`Update`](crate::Update):
    ///
    /// - Its arguments have the number, sizes and meanings of the kernel's parameters. From CUDA
    ///   12.4, a wrong number or size is an error instead.
    /// - With those values and dimensions, the kernel stays inside each buffer, and writes only
    ///   those recorded as written.
    /// - Any other memory that it reaches, say through a table of pointers, stays valid and is not
    ///   viewed until it is done. No edge covers such memory, so if one launch writes what another
    ///   uses, the executor is built [`in_order`](crate::ExecutorBuilder::in_order).
    pub unsafe fn new(stream: &Stream) -> Self {
        Self { stream: stream.clone() }
    }
}

impl GraphBackend for CudaGraphs {
    type Kernel = Kernel;
    type Instance = Graph;

    fn create_graph(
        &mut self,
        _: usize,
        launches: &[Launch<Kernel>],
        edges: &Edges,
    ) -> Result<Graph> {
        let mut builder = Graph::builder(self.stream.device())?;
        for (index, launch) in launches.iter().enumerate() {
            let before = edges.before(index).iter().copied();
            // SAFETY: the caller of `CudaGraphs::new` has promised that every launch matches its
            // kernel's parameters and stays inside its buffers.
            with_node(launch, |node| unsafe { builder.add(node, before) })?;
        }
        builder.build()
    }

    /// The driver takes all of a node's values in one call, whichever have changed.
    fn update_node(
        &mut self,
        graph: &mut Graph,
        index: usize,
        launch: &Launch<Kernel>,
        _: Changes,
    ) -> Result<()> {
        // SAFETY: the caller of `CudaGraphs::new` has promised that every launch matches its
        // kernel's parameters and stays inside its buffers.
        with_node(launch, |node| unsafe { graph.update(index, node) })
    }

    /// The driver may tie a copy or memset to one kind of allocation, such as plain or virtual
    /// memory. An adopted buffer does not tell which it is.
    fn needs_new_graph(&self, launch: &Launch<Kernel>, refusal: &Error) -> bool {
        let Error::Backend { cause, .. } = refusal else { return false };
        let code = cause.downcast_ref().map(DriverError::code);
        launch.kernel().is_none() && code == Some(CUDA_ERROR_INVALID_VALUE)
    }

    fn exec_instance(&mut self, graph: &mut Graph) -> Result<()> {
        graph.launch(&self.stream)
    }

    fn exec_launch(&mut self, _: usize, launch: &Launch<Kernel>) -> Result<()> {
        with_node(launch, |node| match node {
            // SAFETY: the caller of `CudaGraphs::new` has promised that every launch matches its
            // kernel's parameters and stays inside its buffers.
            Node::Kernel(call) => unsafe { self.stream.launch_kernel(call) },
            Node::Copy { src, dst } => self.stream.copy(src, dst),
            Node::Memset { dst, value } => self.stream.memset(dst, value),
            _ => Err(node::MALFORMED),
        })
    }

    fn stream(&self) -> Option<&Stream> {
        Some(&self.stream)
    }

    fn check_launch(&self, launch: &Launch<Kernel>) -> Result<()> {
        with_node(launch, |node| node.check(self.stream.device()))
    }

    fn check_buffer(&self, buffer: &Buffer) -> Result<()> {
        self.stream.check_buffer(buffer)
    }

    fn check_rebinding(&self, work: &Work<Kernel>, old: &Buffer, new: &Buffer) -> Result<()> {
        let is_transfer =
            matches!(work, Work::Copy { len_bytes: 1.. } | Work::Memset { len_bytes: 1.. });
        if is_transfer && old.memory_type() != new.memory_type() {
            let operation = "changing the type of memory of a copy or memset that is not eager";
            return Err(Error::Unsupported { operation });
        }
        Ok(())
    }
}
