//! The tiers' worker, over memory that Python owns.

#![expect(unsafe_code, reason = "it adopts the engine's tensors and stream")]

use infermem::{
    Device, StridedBuffer,
    device::{MemoryType, Stream, StreamMode},
    tier::{self, DiskStore, RemoteStore},
};
use pyo3::{
    buffer::PyUntypedBuffer,
    exceptions::PyValueError,
    prelude::*,
    types::{PyBytes, PyMemoryView},
};

use crate::{
    array,
    error::{TierError, bad_config, seconds, tier_failed},
    list::List,
    tier_config::TierConfig,
    tiered::{decode, encode},
};

/// Runs a `TieredManager`'s plans on one rank's tensors, on threads of its own.
///
/// Each of `buffers` is an array whose first axis is the block id, from 0 to `num_blocks`. A block's
/// bytes are its row of each, in order, and a row must be contiguous. They are NumPy arrays or torch
/// tensors; view those of bfloat16 or fp8 as uint8.
///
/// For tensors on a GPU, give the `torch.cuda.Stream` that the model runs on. A transfer comes after
/// all that is on it when its plan is started. Call it from one thread at a time.
#[pyclass(module = "infermem")]
pub struct Worker(Option<tier::Worker>);

#[pymethods]
impl Worker {
    #[new]
    #[pyo3(signature = (config, buffers, *, rank = 0, stream = None))]
    fn new(
        py: Python<'_>,
        config: &TierConfig,
        buffers: List<Bound<'_, PyAny>>,
        rank: usize,
        stream: Option<Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let describe = if stream.is_some() { Tensor::on_gpu } else { Tensor::on_host };
        let stream = match stream {
            Some(stream) => adopt_stream(&stream)?,
            None => Device::host().stream(StreamMode::Inline).map_err(tier_failed)?,
        };
        let buffers = buffers.0.iter().map(|array| describe(array)?.adopt(stream.device()));
        let buffers = buffers.collect::<PyResult<Vec<_>>>()?;
        if (0..buffers.len()).any(|at| buffers[..at].iter().any(|it| overlap(it, &buffers[at]))) {
            return Err(PyValueError::new_err("two of the buffers share memory"));
        }
        // Pinning memory and opening a disk can take seconds.
        py.detach(|| {
            let mut builder = tier::Worker::builder(&config.config).rank(rank, &stream, buffers);
            if let Some((dir, disk_bytes)) = &config.disk {
                let disk = DiskStore::open(dir.join(format!("rank-{rank}")), *disk_bytes);
                builder = builder.store(disk.map_err(tier_failed)?);
            }
            if let Some(url) = &config.redis_url {
                builder = builder.store(RemoteStore::new(url).map_err(bad_config)?);
            }
            Ok(Self(Some(builder.build().map_err(bad_config)?)))
        })
    }

    /// Starts and stops the plan's transfers. Start plans and run steps in the order in which the
    /// manager made them.
    fn start(&mut self, plan: &[u8]) -> PyResult<()> {
        self.open()?.start(&decode("plan", plan)?).map_err(tier_failed)
    }

    /// A report of what has ended, for `finish_transfers`. Send every report, and one for each plan.
    fn poll<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        encode(py, &self.open()?.poll())
    }

    /// Sleeps until some transfer has got further, and tells whether that was within `timeout` seconds.
    fn wait(&mut self, py: Python<'_>, timeout: f64) -> PyResult<bool> {
        let (worker, timeout) = (self.open()?, seconds("timeout", timeout)?);
        Ok(py.detach(|| worker.wait(timeout)))
    }

    /// Stops the transfers that use the tensors, as before their memory is unmapped. It raises
    /// `TierError` if a copy is still running after `timeout` seconds.
    fn stop_transfers(&mut self, py: Python<'_>, timeout: f64) -> PyResult<()> {
        let (worker, limit) = (self.open()?, seconds("timeout", timeout)?);
        match py.detach(|| worker.stop_transfers(limit)) {
            true => Ok(()),
            false => Err(TierError::new_err(format!("a copy is still running after {timeout} s"))),
        }
    }

    /// Stops its threads, and lets go of the tensors and the disk. Dropping it does the same.
    fn close(&mut self, py: Python<'_>) {
        let worker = self.0.take();
        py.detach(|| drop(worker));
    }
}

impl Worker {
    fn open(&mut self) -> PyResult<&mut tier::Worker> {
        self.0.as_mut().ok_or_else(|| TierError::new_err("the worker is closed"))
    }
}

/// Buffers with the same stride may lie in each other's gaps.
fn overlap(a: &StridedBuffer, b: &StridedBuffer) -> bool {
    let [first, second] =
        if a.buffer().address() <= b.buffer().address() { [a, b] } else { [b, a] };
    let (distance, stride) =
        (second.buffer().address() - first.buffer().address(), a.stride_bytes());
    let offset = distance % stride;
    let is_in_gaps = stride == b.stride_bytes()
        && offset >= first.block_bytes()
        && offset + second.block_bytes() <= stride;
    distance < first.buffer().len_bytes() && !is_in_gaps
}

fn adopt_stream(stream: &Bound<'_, PyAny>) -> PyResult<Stream> {
    let handle = stream.getattr("cuda_stream")?.extract()?;
    let device = Device::cuda(stream.getattr("device_index")?.extract()?).map_err(tier_failed)?;
    // SAFETY: torch's streams are of their GPU's primary context, as this device is, and the
    // object keeps its stream alive.
    unsafe { device.adopt_stream(handle, StreamMode::Queued, stream.clone().unbind()) }
        .map_err(tier_failed)
}

/// Where an array's elements lie, as the array itself says.
struct Tensor {
    /// Keeps the memory in place. Unlike a buffer, it can be dropped on a thread without the GIL.
    owner: Py<PyAny>,
    memory_type: MemoryType,
    address: usize,
    is_writable: bool,
    item_bytes: usize,
    shape: Vec<usize>,
    /// In bytes. An array with no gaps may leave them out.
    strides: Option<Vec<isize>>,
}

impl Tensor {
    fn on_host(array: &Bound<'_, PyAny>) -> PyResult<Self> {
        let view: Bound<'_, PyMemoryView> = array::view(array)?;
        let buffer = PyUntypedBuffer::get(view.as_any())?;
        if buffer.format().to_bytes().contains(&b'O') {
            return Err(PyValueError::new_err("a buffer must hold numbers, not Python objects"));
        }
        Ok(Self {
            owner: view.into_any().unbind(),
            memory_type: MemoryType::Host,
            address: buffer.buf_ptr().expose_provenance(),
            is_writable: !buffer.readonly(),
            item_bytes: buffer.item_size(),
            shape: buffer.shape().into(),
            strides: Some(buffer.strides().into()),
        })
    }

    fn on_gpu(array: &Bound<'_, PyAny>) -> PyResult<Self> {
        let interface = array.getattr("__cuda_array_interface__")?;
        let (address, is_read_only): (usize, bool) = interface.get_item("data")?.extract()?;
        // Such as "<f2": the byte order, the kind and the size.
        let element: String = interface.get_item("typestr")?.extract()?;
        Ok(Self {
            owner: array.clone().unbind(),
            memory_type: MemoryType::Cuda,
            address,
            is_writable: !is_read_only,
            item_bytes: element.get(2..).unwrap_or_default().parse()?,
            shape: interface.get_item("shape")?.extract()?,
            strides: interface.call_method1("get", ("strides",))?.extract()?,
        })
    }

    /// The bytes of a row, and the distance between rows.
    fn rows(&self) -> Result<(usize, usize), &'static str> {
        if self.item_bytes == 0 || self.shape.is_empty() || self.shape.contains(&0) {
            return Err("is empty");
        }
        let stride = |axis: usize| self.strides.as_ref().and_then(|strides| strides.get(axis));
        let mut row_bytes = self.item_bytes;
        for (axis, &len) in self.shape.iter().enumerate().skip(1).rev() {
            if len > 1 && stride(axis).is_some_and(|&stride| stride != row_bytes as isize) {
                return Err("has rows that are not contiguous");
            }
            row_bytes = row_bytes.saturating_mul(len);
        }
        match stride(0).map_or(Ok(row_bytes), |&stride| stride.try_into()) {
            Ok(stride_bytes) if stride_bytes >= row_bytes => Ok((row_bytes, stride_bytes)),
            _ => Err("has rows that overlap or run backwards"),
        }
    }

    fn adopt(self, device: &Device) -> PyResult<StridedBuffer> {
        let rows = if self.is_writable { self.rows() } else { Err("is read-only") };
        let (row_bytes, stride_bytes) = rows.map_err(|fault| {
            PyValueError::new_err(format!("the buffer of shape {:?} {fault}", self.shape))
        })?;
        let len_bytes = stride_bytes.saturating_mul(self.shape[0] - 1).saturating_add(row_bytes);
        // SAFETY: the array says that this writable memory is its own, and `owner` keeps it in place.
        // The worker touches only the rows of blocks that a transfer holds, which no step is given.
        let buffer = unsafe {
            device.adopt(self.address, len_bytes, self.memory_type, "KV cache", self.owner)
        };
        Ok(StridedBuffer::new(buffer.map_err(tier_failed)?, row_bytes, stride_bytes))
    }
}
