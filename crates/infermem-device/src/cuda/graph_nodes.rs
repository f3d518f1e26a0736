//! Reads back what foreign code recorded in a capture.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr;

use cudarc::driver::sys::{CUgraphNodeType, CUmemorytype, CUpointer_attribute};

use super::driver::{Driver, Handle, call};
use super::graph::Graph;
use crate::Result;

const NODE_COPY: u32 = CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMCPY as u32;
const NODE_ALLOC: u32 = CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_ALLOC as u32;
const NODE_FREE: u32 = CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_FREE as u32;
const HOST: u32 = CUmemorytype::CU_MEMORYTYPE_HOST as u32;
const UNIFIED: u32 = CUmemorytype::CU_MEMORYTYPE_UNIFIED as u32;

impl Graph {
    /// The pageable host memory that its copies read or write, as the first row of each.
    ///
    /// A graph holds only the addresses, and nothing here can keep such memory alive.
    pub fn pageable_copies(&self) -> Result<Vec<Range<usize>>> {
        // SAFETY: the graph is live, and each query matches its node's type.
        self.resources.context.raw.enter(|driver| unsafe {
            let (mut ranges, mut allocations) = (Vec::new(), Vec::new());
            for (node, kind) in nodes(driver, self.resources.graph)? {
                match kind {
                    NODE_COPY => ranges.extend(maybe_host_sides(driver, node)?),
                    NODE_ALLOC => allocations.push(allocation(driver, node)?),
                    _ => {}
                }
            }
            let mut pageable = Vec::new();
            for range in ranges {
                // The driver need not know the graph's own allocations before a launch.
                let is_own = allocations.iter().any(|own| own.contains(&(range.start as u64)));
                if !is_own && !is_known(driver, range.start)? {
                    pageable.push(range);
                }
            }
            Ok(pageable)
        })
    }
}

/// The addresses that a graph allocates and does not free.
///
/// # Safety
///
/// `graph` is live.
pub(super) unsafe fn leftovers(driver: &Driver, graph: Handle) -> Result<Vec<u64>> {
    // An address may be allocated again after it was freed, and the nodes come in no order.
    let mut balances = BTreeMap::<u64, isize>::new();
    // SAFETY: the graph is live, and each query matches its node's type.
    unsafe {
        for (node, kind) in nodes(driver, graph)? {
            let mut address = 0;
            match kind {
                NODE_ALLOC => address = allocation(driver, node)?.start,
                NODE_FREE => call!(driver, cuGraphMemFreeNodeGetParams?(node, &mut address))?,
                _ => continue,
            }
            *balances.entry(address).or_default() += if kind == NODE_ALLOC { 1 } else { -1 };
        }
    }
    Ok(balances.into_iter().filter(|&(_, balance)| balance > 0).map(|(at, _)| at).collect())
}

/// Each node, with its type.
///
/// # Safety
///
/// `graph` is live.
unsafe fn nodes(driver: &Driver, graph: Handle) -> Result<Vec<(Handle, u32)>> {
    let mut count = 0;
    // SAFETY: `nodes` has room for `count`.
    unsafe {
        call!(driver, cuGraphGetNodes?(graph, ptr::null_mut(), &mut count))?;
        let mut nodes = vec![0; count];
        if count > 0 {
            call!(driver, cuGraphGetNodes?(graph, nodes.as_mut_ptr(), &mut count))?;
        }
        let with_type = |node| {
            let mut kind = 0;
            call!(driver, cuGraphNodeGetType?(node, &mut kind)).map(|()| (node, kind))
        };
        nodes.into_iter().map(with_type).collect()
    }
}

/// # Safety
///
/// `node` is a live allocation node.
unsafe fn allocation(driver: &Driver, node: Handle) -> Result<Range<u64>> {
    let mut params = MaybeUninit::zeroed();
    // SAFETY: the caller passes an allocation node. The driver may write enum values that cudarc
    // lacks, so only integer fields are read.
    unsafe {
        call!(driver, cuGraphMemAllocNodeGetParams?(node, params.as_mut_ptr()))?;
        let (start, len_bytes) = ((*params.as_ptr()).dptr, (*params.as_ptr()).bytesize);
        Ok(start..start + len_bytes as u64)
    }
}

/// The source and the destination of a copy node, except any that is declared as device memory.
///
/// # Safety
///
/// `node` is a live copy node.
unsafe fn maybe_host_sides(
    driver: &Driver,
    node: Handle,
) -> Result<impl Iterator<Item = Range<usize>>> {
    let mut params = MaybeUninit::zeroed();
    // SAFETY: the caller passes a copy node. The types of memory are read as integers, not as enums.
    unsafe {
        call!(driver, cuGraphMemcpyNodeGetParams?(node, params.as_mut_ptr()))?;
        let copy = params.as_ptr();
        let side = |kind: *const CUmemorytype, host: usize, unified: u64, offset: usize| {
            let base = match kind.cast::<u32>().read() {
                HOST => host,
                UNIFIED => unified as usize,
                _ => return None,
            };
            Some(base + offset..base + offset + (*copy).WidthInBytes)
        };
        let (src, dst) = ((*copy).srcHost.addr(), (*copy).dstHost.addr());
        let sides = [
            side(&raw const (*copy).srcMemoryType, src, (*copy).srcDevice, (*copy).srcXInBytes),
            side(&raw const (*copy).dstMemoryType, dst, (*copy).dstDevice, (*copy).dstXInBytes),
        ];
        Ok(sides.into_iter().flatten())
    }
}

/// Whether the driver allocated, mapped or pinned the memory at `address`.
fn is_known(driver: &Driver, address: usize) -> Result<bool> {
    let (mut attribute, mut kind) = (CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 0u32);
    let mut data = (&raw mut kind).cast();
    // SAFETY: the attribute has 32 bits. For an address that the driver does not know, it is 0.
    unsafe {
        call!(driver, cuPointerGetAttributes?(1, &mut attribute, &mut data, address as u64))
    }?;
    Ok(kind != 0)
}
