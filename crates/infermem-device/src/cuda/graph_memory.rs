//! The memory that graphs allocate for themselves.

use cudarc::driver::sys::CUgraphMem_attribute::{
    CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, CU_GRAPH_MEM_ATTR_USED_MEM_CURRENT,
};

use super::driver::call;
use crate::{Device, Result};

/// What the driver holds on a GPU for the memory nodes of all the process's graphs. A graph's
/// share appears when it is first launched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GraphMemory {
    /// What belongs to graphs now.
    pub used_bytes: usize,
    /// What has been taken from the GPU, in use or cached.
    pub reserved_bytes: usize,
}

impl Device {
    /// What the driver holds for the memory nodes of graphs.
    pub fn cuda_graph_memory(&self) -> Result<GraphMemory> {
        let memory = &self.cuda_backend()?.memory;
        memory.context.raw.enter(|driver| {
            let read = |attribute| {
                let mut bytes = 0;
                // SAFETY: both attributes have 64 bits.
                unsafe {
                    call!(
                        driver,
                        cuDeviceGetGraphMemAttribute?(memory.device, attribute, &mut bytes)
                    )
                }
                .map(|()| bytes as usize)
            };
            Ok(GraphMemory {
                used_bytes: read(CU_GRAPH_MEM_ATTR_USED_MEM_CURRENT)?,
                reserved_bytes: read(CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT)?,
            })
        })
    }

    /// Gives back the part of that memory that no queued launch or live allocation needs.
    pub fn trim_cuda_graph_memory(&self) -> Result<()> {
        let backend = self.cuda_backend()?;
        // Streams may still hold graphs that were dropped.
        backend.reclaim();
        // SAFETY: the device is the context's.
        backend
            .memory
            .context
            .raw
            .enter(|driver| unsafe { call!(driver, cuDeviceGraphMemTrim?(backend.memory.device)) })
    }
}
