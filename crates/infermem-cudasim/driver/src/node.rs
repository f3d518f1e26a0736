//! A node's parameters, and the work that they describe.

#![allow(unsafe_code)]

use crate::call::{Call, array};
use crate::error::{INVALID_VALUE, Result, misuse, require};
use crate::schedule::Work;
use crate::span::{READ, Side, WRITE};
use crate::transfer::{Source, Transfer};
use crate::types::*;

fn side(kind: CUmemorytype, host: usize, device: usize, offset: usize) -> Result<Side> {
    match kind {
        CU_MEMORYTYPE_HOST => Ok(Side::Host(host.wrapping_add(offset))),
        CU_MEMORYTYPE_DEVICE => Ok(Side::Device(device.wrapping_add(offset))),
        CU_MEMORYTYPE_UNIFIED => Ok(Side::Any(device.wrapping_add(offset))),
        _ => Err(misuse(INVALID_VALUE, format!("memory type {kind} is not simulated"))),
    }
}

impl Call {
    /// # Safety
    ///
    /// `launch` is null or valid, and so are the pointers in it. The second version of the struct
    /// starts with the first, and its other fields count only when `func` is null.
    pub unsafe fn kernel_node(&self, launch: *const CUDA_KERNEL_NODE_PARAMS_v1) -> Result<Work> {
        self.current()?;
        // SAFETY: the caller passes null or valid kernel parameters, and `array` refuses null.
        unsafe { self.kernel(&array(launch, 1)?[0]) }.map(Work::Kernel)
    }

    fn node_device(&self, context: CUcontext) -> Result<CUdevice> {
        self.current()?;
        require!(context != 0, INVALID_CONTEXT, "the node's context is null");
        self.device_of(context)
    }

    pub fn copy_node(&mut self, copy: &CUDA_MEMCPY3D, context: CUcontext) -> Result<Work> {
        let (device, bytes) = (self.node_device(context)?, copy.WidthInBytes);
        let extent = [bytes, copy.Height, copy.Depth];
        require!(!extent.contains(&0), INVALID_VALUE, "a copy of {extent:?} is empty");
        require!(
            extent[1..] == [1, 1] && [copy.srcY, copy.srcZ, copy.dstY, copy.dstZ] == [0; 4],
            INVALID_VALUE,
            "only copies of one dimension are simulated"
        );
        let reserved = [copy.srcLOD, copy.dstLOD, copy.reserved0, copy.reserved1];
        require!(reserved == [0; 4], INVALID_VALUE, "the reserved fields must be 0");
        for (pitch, x) in [(copy.srcPitch, copy.srcXInBytes), (copy.dstPitch, copy.dstXInBytes)] {
            let fits = pitch == 0 || pitch >= x.saturating_add(bytes);
            require!(fits, INVALID_VALUE, "a pitch of {pitch} is less than the row");
        }
        let to = side(copy.dstMemoryType, copy.dstHost, copy.dstDevice, copy.dstXInBytes)?;
        let from = side(copy.srcMemoryType, copy.srcHost, copy.srcDevice, copy.srcXInBytes)?;
        let to = self.node_span(to, bytes, WRITE, device)?;
        let from = self.node_span(from, bytes, READ, device)?;
        self.check_independent([(&to, &from)].into_iter());
        Ok(Work::Transfers(vec![Transfer { to, from: Source::Span(from) }]))
    }

    /// A copy node's parameters. A source on the host is called so, and any other side is a unified
    /// address, so a program must be ready for both ways of naming memory.
    pub fn copy_of_node(&self, node: CUgraphNode) -> Result<CUDA_MEMCPY3D> {
        let transfer =
            if let Work::Transfers(list) = self.node_work(node)? { list.first() } else { None };
        let Some(Transfer { to, from: Source::Span(from) }) = transfer else {
            return Err(misuse(INVALID_VALUE, "the node is not a copy"));
        };
        let (source_type, host, unified) = match from.is_host() {
            true => (CU_MEMORYTYPE_HOST, from.address, 0),
            false => (CU_MEMORYTYPE_UNIFIED, 0, from.address),
        };
        Ok(CUDA_MEMCPY3D {
            srcMemoryType: source_type,
            srcHost: host,
            srcDevice: unified,
            dstMemoryType: CU_MEMORYTYPE_UNIFIED,
            dstDevice: to.address,
            WidthInBytes: to.bytes,
            Height: 1,
            Depth: 1,
            // SAFETY: every field is an integer.
            ..unsafe { std::mem::zeroed() }
        })
    }

    pub fn fill_node(&self, fill: &CUDA_MEMSET_NODE_PARAMS, context: CUcontext) -> Result<Work> {
        let device = self.node_device(context)?;
        let CUDA_MEMSET_NODE_PARAMS { dst, value, width, height, .. } = *fill;
        let element = fill.elementSize as usize;
        require!(matches!(element, 1 | 2 | 4), INVALID_VALUE, "an element of {element} bytes");
        require!(
            width > 0 && height > 0,
            INVALID_VALUE,
            "a memset of {width} by {height} is empty"
        );
        require!(height == 1, INVALID_VALUE, "only memsets of one dimension are simulated");
        require!(
            dst.is_multiple_of(element),
            INVALID_VALUE,
            "{dst:#x} is not aligned to {element}"
        );
        let fits = u64::from(value) >> (8 * element) == 0;
        require!(fits, INVALID_VALUE, "{value:#x} does not fit in {element} bytes");
        let to = self.node_span(Side::Device(dst), width.saturating_mul(element), WRITE, device)?;
        let from = Source::Fill(value.to_le_bytes()[..element].to_vec());
        Ok(Work::Transfers(vec![Transfer { to, from }]))
    }
}
