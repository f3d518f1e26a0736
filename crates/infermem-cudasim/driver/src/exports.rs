//! The entry points. To add one, add a line here: the export, `cuGetProcAddress` and the
//! signature test all come from it. Use `cuda.h`'s type names, and `cudaTypedefs.h`'s version.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uchar, c_uint, c_ulonglong, c_void};

use crate::call::{array, enter, list, out};
use crate::copy::Batch;
use crate::error::{self, INVALID_VALUE, NOT_FOUND, Result, failure};
use crate::memory::Kind;
use crate::schedule::Work;
use crate::span::Side;
use crate::types::*;

entry_points! {
    CUresult;

    2000 [cuInit] (flags: c_uint) => |call| call.init(flags);
    2020 [cuDriverGetVersion] (version: *mut c_int) => |call| out(version)?.set(call.version);
    6000 [cuGetErrorName] (code: CUresult, name: *mut *const c_char)
        => |_| put_text(name, error::explain(code).map(|(name, _)| name));
    6000 [cuGetErrorString] (code: CUresult, text: *mut *const c_char)
        => |_| put_text(text, error::explain(code).map(|(_, text)| text));
    11030 [cuGetProcAddress] (name: *const c_char, found: *mut *mut c_void, version: c_int, flags: cuuint64_t)
        => |call| {
            let (address, _) = call.look_up(text(name)?, version, flags)?;
            out(found)?.set(address as _)?;
            if address == 0 { Err(failure(NOT_FOUND)) } else { Ok(()) }
        };
    12000 [cuGetProcAddress_v2] (
        name: *const c_char, found: *mut *mut c_void, version: c_int, flags: cuuint64_t,
        status: *mut CUdriverProcAddressQueryResult,
    ) => |call| {
        let (address, outcome) = call.look_up(text(name)?, version, flags)?;
        put_if_wanted(status, outcome);
        out(found)?.set(address as _)
    };

    // Devices
    2000 [cuDeviceGetCount] (count: *mut c_int) => |call| out(count)?.set(call.device_count);
    2000 [cuDeviceGet] (device: *mut CUdevice, ordinal: c_int) => |call| out(device)?.set(call.find_device(ordinal)?);
    2000 [cuDeviceGetName] (name: *mut c_char, capacity: c_int, device: CUdevice) => |call| {
        out(name)?;
        let text = call.device_name(device, capacity)?;
        name.copy_from(text.as_ptr().cast(), text.len());
        Ok(())
    };
    2000 [cuDeviceGetAttribute] (value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice)
        => |call| out(value)?.set(call.device_attribute(attribute, device)?);
    3020 [cuDeviceTotalMem_v2] (bytes: *mut usize, device: CUdevice)
        => |call| out(bytes)?.set(call.device(device).map(|_| call.device_bytes)?);
    11020 [cuDeviceGetDefaultMemPool cuDeviceGetMemPool] (pool: *mut CUmemoryPool, device: CUdevice)
        => |call| out(pool)?.set(call.default_pool(device)?);

    // Contexts
    7000 [cuDevicePrimaryCtxRetain] (context: *mut CUcontext, device: CUdevice)
        => |call| out(context)?.set(call.retain_primary(device)?);
    7000 [cuDevicePrimaryCtxGetState] (device: CUdevice, flags: *mut c_uint, active: *mut c_int)
        => |call| out(flags)?.set(0).and(out(active)?.set(call.is_primary_active(device)?.into()));
    11000 [cuDevicePrimaryCtxRelease_v2] (device: CUdevice) => |call| call.release_primary(device);
    3020 [cuCtxCreate_v2] (context: *mut CUcontext, flags: c_uint, device: CUdevice)
        => |call| out(context)?.set(call.create_context(flags, device, true)?);
    11040 [cuCtxCreate_v3] (
        context: *mut CUcontext, _affinities: *mut CUexecAffinityParam, count: c_int, flags: c_uint,
        device: CUdevice,
    ) => |call| out(context)?.set(call.create_context(flags, device, count == 0)?);
    12050 [cuCtxCreate_v4] (context: *mut CUcontext, extra: *mut CUctxCreateParams, flags: c_uint, device: CUdevice)
        => |call| {
            let plain = extra.as_ref().is_none_or(|e| e.numExecAffinityParams == 0 && e.cigParams.is_null());
            out(context)?.set(call.create_context(flags, device, plain)?)
        };
    4000 [cuCtxDestroy_v2] (context: CUcontext) => |call| call.destroy_context(context);
    4000 [cuCtxPushCurrent_v2] (context: CUcontext) => |call| call.push_context(context);
    4000 [cuCtxPopCurrent_v2] (context: *mut CUcontext)
        => |call| call.pop_context().map(|popped| put_if_wanted(context, popped));
    4000 [cuCtxSetCurrent] (context: CUcontext) => |call| call.set_context(context);
    4000 [cuCtxGetCurrent] (context: *mut CUcontext) => |call| out(context)?.set(call.top());
    2000 [cuCtxGetDevice] (device: *mut CUdevice) => |call| out(device)?.set(call.device_of(0)?);
    13000 [cuCtxGetDevice_v2] (device: *mut CUdevice, context: CUcontext)
        => |call| out(device)?.set(call.device_of(context)?);
    2000 [cuCtxSynchronize] () => |call| call.refuse_if_capturing(0).and_then(|()| call.synchronize_context(0));
    13000 [cuCtxSynchronize_v2] (context: CUcontext)
        => |call| call.refuse_if_capturing(context).and_then(|()| call.synchronize_context(context));

    // Memory
    3020 [cuMemGetInfo_v2] (free: *mut usize, total: *mut usize) => |call| {
        put_if_wanted(free, call.free_bytes(call.device_of(0)?));
        put_if_wanted(total, call.device_bytes);
        Ok(())
    };
    3020 [cuMemAlloc_v2] (address: *mut CUdeviceptr, bytes: usize) => |call| out(address)?.set(call.allocate(bytes)?);
    6000 [cuMemAllocManaged] (address: *mut CUdeviceptr, bytes: usize, flags: c_uint)
        => |call| out(address)?.set(call.allocate_managed(bytes, flags)?);
    3020 [cuMemAllocPitch_v2] (address: *mut CUdeviceptr, pitch: *mut usize, width: usize, height: usize, element: c_uint)
        => |call| {
            let (address, pitch) = (out(address)?, out(pitch)?);
            let allocated = call.allocate_pitched(width, height, element)?;
            address.set(allocated.0).and(pitch.set(allocated.1))
        };
    3020 [cuMemFree_v2] (address: CUdeviceptr)
        => |call| call.free(address, &[Kind::Device, Kind::Managed, Kind::Pooled, Kind::GraphMemory]);
    3020 [cuMemAllocHost_v2] (address: *mut *mut c_void, bytes: usize)
        => |call| out(address)?.set(call.allocate_pinned(bytes, 0)? as _);
    2020 [cuMemHostAlloc] (address: *mut *mut c_void, bytes: usize, flags: c_uint)
        => |call| out(address)?.set(call.allocate_pinned(bytes, flags)? as _);
    2000 [cuMemFreeHost] (address: *mut c_void) => |call| call.free(address as _, &[Kind::Pinned]);
    6050 [cuMemHostRegister_v2] (address: *mut c_void, bytes: usize, flags: c_uint)
        => |call| call.register(address as _, bytes, flags);
    4000 [cuMemHostUnregister] (address: *mut c_void) => |call| call.unregister(address as _);
    11020 [cuMemAllocAsync cuMemAllocAsync_ptsz] (address: *mut CUdeviceptr, bytes: usize, stream: CUstream)
        => |call| out(address)?.set(call.allocate_async(bytes, None, stream)?);
    11020 [cuMemAllocFromPoolAsync cuMemAllocFromPoolAsync_ptsz]
        (address: *mut CUdeviceptr, bytes: usize, pool: CUmemoryPool, stream: CUstream)
        => |call| out(address)?.set(call.allocate_async(bytes, Some(pool), stream)?);
    11020 [cuMemFreeAsync cuMemFreeAsync_ptsz] (address: CUdeviceptr, stream: CUstream)
        => |call| call.free_async(address, stream);

    // Questions about addresses
    4000 [cuPointerGetAttribute] (data: *mut c_void, attribute: CUpointer_attribute, address: CUdeviceptr)
        => |call| call.pointer_attribute(data, attribute, address, false);
    7000 [cuPointerGetAttributes]
        (count: c_uint, attributes: *mut CUpointer_attribute, data: *mut *mut c_void, address: CUdeviceptr)
        => |call| {
            let mut pairs = array(attributes, count as usize)?.iter().zip(array(data, count as usize)?);
            pairs.try_for_each(|(&attribute, &data)| call.pointer_attribute(data, attribute, address, true))
        };
    3020 [cuMemGetAddressRange_v2] (start: *mut CUdeviceptr, bytes: *mut usize, address: CUdeviceptr) => |call| {
        call.current()?;
        let (found, region) = call.known(address).map_err(|_| failure(NOT_FOUND))?;
        put_if_wanted(start, found);
        put_if_wanted(bytes, region.bytes);
        Ok(())
    };
    2030 [cuMemHostGetFlags] (flags: *mut c_uint, address: *mut c_void)
        => |call| out(flags)?.set(call.known_host(address as _)?.flags);
    3020 [cuMemHostGetDevicePointer_v2] (mapped: *mut CUdeviceptr, address: *mut c_void, _flags: c_uint)
        => |call| out(mapped)?.set(call.current().and(call.known_host(address as _)).map(|_| address as _)?);

    // Streams
    2000 [cuStreamCreate] (stream: *mut CUstream, flags: c_uint) => |call| out(stream)?.set(call.create_stream(flags)?);
    4000 [cuStreamDestroy_v2] (stream: CUstream) => |call| call.destroy_stream(stream);
    2000 [cuStreamQuery cuStreamQuery_ptsz] (stream: CUstream) => |call| call.query_stream(stream);
    2000 [cuStreamSynchronize cuStreamSynchronize_ptsz] (stream: CUstream) => |call| call.synchronize_stream(stream);
    3020 [cuStreamWaitEvent cuStreamWaitEvent_ptsz] (stream: CUstream, event: CUevent, flags: c_uint)
        => |call| call.wait_for_event(stream, event, flags);
    9020 [cuStreamGetCtx cuStreamGetCtx_ptsz] (stream: CUstream, context: *mut CUcontext)
        => |call| out(context)?.set(call.stream_context(stream)?);
    12050 [cuStreamGetCtx_v2 cuStreamGetCtx_v2_ptsz] (stream: CUstream, context: *mut CUcontext, green: *mut CUgreenCtx)
        => |call| {
            put_if_wanted(green, 0);
            out(context)?.set(call.stream_context(stream)?)
        };
    10000 [cuLaunchHostFunc cuLaunchHostFunc_ptsz] (stream: CUstream, function: CUhostFn, data: *mut c_void)
        => |call| call.launch_host_function(stream, function, data);

    // Events
    2000 [cuEventCreate] (event: *mut CUevent, flags: c_uint) => |call| out(event)?.set(call.create_event(flags)?);
    4000 [cuEventDestroy_v2] (event: CUevent) => |call| call.destroy_event(event);
    2000 [cuEventRecord cuEventRecord_ptsz] (event: CUevent, stream: CUstream) => |call| call.record_event(event, stream);
    2000 [cuEventQuery] (event: CUevent) => |call| call.query_event(event);
    2000 [cuEventSynchronize] (event: CUevent) => |call| call.synchronize_event(event);

    // Copies and fills
    4000 [cuMemcpy cuMemcpy_ptds] (to: CUdeviceptr, from: CUdeviceptr, bytes: usize)
        => |call| call.copy(Side::Any(to), Side::Any(from), bytes, None);
    3020 [cuMemcpyHtoD_v2 cuMemcpyHtoD_v2_ptds] (to: CUdeviceptr, from: *const c_void, bytes: usize)
        => |call| call.copy(Side::Device(to), Side::Host(from as _), bytes, None);
    3020 [cuMemcpyDtoH_v2 cuMemcpyDtoH_v2_ptds] (to: *mut c_void, from: CUdeviceptr, bytes: usize)
        => |call| call.copy(Side::Host(to as _), Side::Device(from), bytes, None);
    3020 [cuMemcpyDtoD_v2 cuMemcpyDtoD_v2_ptds] (to: CUdeviceptr, from: CUdeviceptr, bytes: usize)
        => |call| call.copy(Side::Device(to), Side::Device(from), bytes, None);
    4000 [cuMemcpyAsync cuMemcpyAsync_ptsz] (to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream)
        => |call| call.copy(Side::Any(to), Side::Any(from), bytes, Some(stream));
    3020 [cuMemcpyHtoDAsync_v2 cuMemcpyHtoDAsync_v2_ptsz] (to: CUdeviceptr, from: *const c_void, bytes: usize, stream: CUstream)
        => |call| call.copy(Side::Device(to), Side::Host(from as _), bytes, Some(stream));
    3020 [cuMemcpyDtoHAsync_v2 cuMemcpyDtoHAsync_v2_ptsz] (to: *mut c_void, from: CUdeviceptr, bytes: usize, stream: CUstream)
        => |call| call.copy(Side::Host(to as _), Side::Device(from), bytes, Some(stream));
    3020 [cuMemcpyDtoDAsync_v2 cuMemcpyDtoDAsync_v2_ptsz] (to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream)
        => |call| call.copy(Side::Device(to), Side::Device(from), bytes, Some(stream));
    12080 [cuMemcpyBatchAsync cuMemcpyBatchAsync_ptsz] (
        to: *mut CUdeviceptr, from: *mut CUdeviceptr, sizes: *mut usize, count: usize,
        attributes: *mut CUmemcpyAttributes, starts: *mut usize, attribute_count: usize,
        failed: *mut usize, stream: CUstream,
    ) => |call| {
        let mut index = usize::MAX;
        let outcome = batch(to, from, sizes, count, attributes, starts, attribute_count)
            .and_then(|batch| call.copy_batch(&batch, stream, &mut index));
        put_if_wanted(failed, index);
        outcome
    };
    13000 [cuMemcpyBatchAsync_v2 cuMemcpyBatchAsync_v2_ptsz] (
        to: *mut CUdeviceptr, from: *mut CUdeviceptr, sizes: *mut usize, count: usize,
        attributes: *mut CUmemcpyAttributes, starts: *mut usize, attribute_count: usize, stream: CUstream,
    ) => |call| call.copy_batch(&batch(to, from, sizes, count, attributes, starts, attribute_count)?, stream, &mut 0);
    3020 [cuMemsetD8_v2 cuMemsetD8_v2_ptds] (address: CUdeviceptr, value: c_uchar, bytes: usize)
        => |call| call.fill(address, value, bytes, None);
    3020 [cuMemsetD8Async cuMemsetD8Async_ptsz] (address: CUdeviceptr, value: c_uchar, bytes: usize, stream: CUstream)
        => |call| call.fill(address, value, bytes, Some(stream));

    // Modules and kernels
    2000 [cuModuleLoadData] (module: *mut CUmodule, image: *const c_void) => |call| out(module)?.set(call.load_module(image)?);
    2000 [cuModuleUnload] (module: CUmodule) => |call| call.unload_module(module);
    2000 [cuModuleGetFunction] (function: *mut CUfunction, module: CUmodule, name: *const c_char)
        => |call| out(function)?.set(call.find_function(module, text(name)?)?);
    12040 [cuFuncGetParamInfo] (function: CUfunction, index: usize, offset: *mut usize, bytes: *mut usize) => |call| {
        let (offset, place) = (out(offset)?, call.parameter(function, index)?);
        put_if_wanted(bytes, place.len());
        offset.set(place.start)
    };
    4000 [cuLaunchKernel cuLaunchKernel_ptsz] (
        func: CUfunction, gridDimX: c_uint, gridDimY: c_uint, gridDimZ: c_uint,
        blockDimX: c_uint, blockDimY: c_uint, blockDimZ: c_uint, sharedMemBytes: c_uint,
        stream: CUstream, kernelParams: *mut *mut c_void, extra: *mut *mut c_void,
    ) => |call| {
        let launch = CUDA_KERNEL_NODE_PARAMS_v1 {
            func, gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes, kernelParams, extra,
        };
        call.launch_kernel(&launch, stream)
    };

    // Graphs
    10000 [cuGraphCreate] (graph: *mut CUgraph, flags: c_uint) => |call| out(graph)?.set(call.create_graph(flags)?);
    10000 [cuGraphDestroy] (graph: CUgraph) => |call| call.destroy_graph(graph);
    10000 [cuGraphAddEmptyNode] (node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize)
        => |call| out(node)?.set(call.add_node(graph, list(after, count)?, Work::Nothing)?);
    10000 [cuGraphAddKernelNode] (
        node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
        launch: *const CUDA_KERNEL_NODE_PARAMS_v1,
    ) => |call| {
        let work = call.kernel_node(launch)?;
        out(node)?.set(call.add_node(graph, list(after, count)?, work)?)
    };
    12000 [cuGraphAddKernelNode_v2] (
        node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
        launch: *const CUDA_KERNEL_NODE_PARAMS_v2,
    ) => |call| {
        let work = call.kernel_node(launch.cast())?;
        out(node)?.set(call.add_node(graph, list(after, count)?, work)?)
    };
    10000 [cuGraphAddMemcpyNode] (
        node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
        copy: *const CUDA_MEMCPY3D, context: CUcontext,
    ) => |call| {
        let work = call.copy_node(&array(copy, 1)?[0], context)?;
        out(node)?.set(call.add_node(graph, list(after, count)?, work)?)
    };
    10000 [cuGraphAddMemsetNode] (
        node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
        fill: *const CUDA_MEMSET_NODE_PARAMS, context: CUcontext,
    ) => |call| {
        let work = call.fill_node(&array(fill, 1)?[0], context)?;
        out(node)?.set(call.add_node(graph, list(after, count)?, work)?)
    };
    10000 [cuGraphGetNodes] (graph: CUgraph, nodes: *mut CUgraphNode, count: *mut usize) => |call| {
        let (all, room) = (call.graph(graph)?, array(count, 1)?[0]);
        if nodes.is_null() {
            return out(count)?.set(all.len());
        }
        error::require!(room > 0, INVALID_VALUE, "an array with room for no nodes");
        (0..room).for_each(|index| nodes.add(index).write(all.get(index).map_or(0, |node| node.handle)));
        out(count)?.set(room.min(all.len()))
    };
    10000 [cuGraphNodeGetType] (node: CUgraphNode, kind: *mut CUgraphNodeType)
        => |call| out(kind)?.set(call.node_work(node)?.node_type());
    10000 [cuGraphMemcpyNodeGetParams] (node: CUgraphNode, copy: *mut CUDA_MEMCPY3D)
        => |call| out(copy)?.set(call.copy_of_node(node)?);
    11040 [cuGraphInstantiateWithFlags] (instance: *mut CUgraphExec, graph: CUgraph, flags: c_ulonglong)
        => |call| out(instance)?.set(call.instantiate(graph, flags)?);
    10000 [cuGraphExecDestroy] (instance: CUgraphExec) => |call| call.destroy_instance(instance);
    11010 [cuGraphUpload cuGraphUpload_ptsz] (instance: CUgraphExec, stream: CUstream)
        => |call| call.upload_instance(instance, stream);
    10000 [cuGraphLaunch cuGraphLaunch_ptsz] (instance: CUgraphExec, stream: CUstream)
        => |call| call.launch_instance(instance, stream);
    10010 [cuGraphExecKernelNodeSetParams]
        (instance: CUgraphExec, node: CUgraphNode, launch: *const CUDA_KERNEL_NODE_PARAMS_v1)
        => |call| call.kernel_node(launch).and_then(|work| call.update_node(instance, node, work));
    12000 [cuGraphExecKernelNodeSetParams_v2]
        (instance: CUgraphExec, node: CUgraphNode, launch: *const CUDA_KERNEL_NODE_PARAMS_v2)
        => |call| call.kernel_node(launch.cast()).and_then(|work| call.update_node(instance, node, work));
    10020 [cuGraphExecMemcpyNodeSetParams]
        (instance: CUgraphExec, node: CUgraphNode, copy: *const CUDA_MEMCPY3D, context: CUcontext)
        => |call| call.copy_node(&array(copy, 1)?[0], context).and_then(|work| call.update_node(instance, node, work));
    10020 [cuGraphExecMemsetNodeSetParams]
        (instance: CUgraphExec, node: CUgraphNode, fill: *const CUDA_MEMSET_NODE_PARAMS, context: CUcontext)
        => |call| call.fill_node(&array(fill, 1)?[0], context).and_then(|work| call.update_node(instance, node, work));

    // Capture
    10010 [cuStreamBeginCapture_v2 cuStreamBeginCapture_v2_ptsz] (stream: CUstream, mode: CUstreamCaptureMode)
        => |call| call.begin_capture(stream, mode);
    10000 [cuStreamEndCapture cuStreamEndCapture_ptsz] (stream: CUstream, graph: *mut CUgraph)
        => |call| out(graph)?.set(0).and(out(graph)?.set(call.end_capture(stream)?));
    10000 [cuStreamIsCapturing cuStreamIsCapturing_ptsz] (stream: CUstream, status: *mut CUstreamCaptureStatus)
        => |call| out(status)?.set(call.capture_status(stream)?.0);
    10010 [cuStreamGetCaptureInfo cuStreamGetCaptureInfo_ptsz]
        (stream: CUstream, status: *mut CUstreamCaptureStatus, id: *mut cuuint64_t)
        => |call| {
            let (status, found) = (out(status)?, call.capture_status(stream)?);
            put_if_wanted(id, found.1);
            status.set(found.0)
        };
    10010 [cuThreadExchangeStreamCaptureMode] (mode: *mut CUstreamCaptureMode)
        => |call| out(mode)?.set(call.exchange_capture_mode(*mode)?);

    // Graph memory
    11040 [cuGraphMemAllocNodeGetParams] (node: CUgraphNode, allocation: *mut CUDA_MEM_ALLOC_NODE_PARAMS)
        => |call| out(allocation)?.set(call.allocation_node(node)?);
    11040 [cuGraphMemFreeNodeGetParams] (node: CUgraphNode, address: *mut CUdeviceptr)
        => |call| out(address)?.set(call.free_node(node)?);
    11040 [cuDeviceGetGraphMemAttribute] (device: CUdevice, attribute: CUgraphMem_attribute, bytes: *mut c_void)
        => |call| out(bytes.cast())?.set(call.graph_memory_attribute(device, attribute)?);
    11040 [cuDeviceGraphMemTrim] (device: CUdevice) => |call| call.trim_graph_memory(device);

    // Virtual memory
    10020 [cuMemGetAllocationGranularity]
        (bytes: *mut usize, properties: *const CUmemAllocationProp, option: CUmemAllocationGranularity_flags)
        => |call| out(bytes)?.set(call.granularity(&array(properties, 1)?[0], option)?);
    10020 [cuMemAddressReserve]
        (address: *mut CUdeviceptr, bytes: usize, alignment: usize, _hint: CUdeviceptr, flags: c_ulonglong)
        => |call| out(address)?.set(call.reserve(bytes, alignment, flags)?);
    10020 [cuMemAddressFree] (address: CUdeviceptr, bytes: usize) => |call| call.free_reservation(address, bytes);
    10020 [cuMemCreate] (
        handle: *mut CUmemGenericAllocationHandle, bytes: usize, properties: *const CUmemAllocationProp,
        flags: c_ulonglong,
    ) => |call| out(handle)?.set(call.create_physical(bytes, &array(properties, 1)?[0], flags)?);
    10020 [cuMemRelease] (handle: CUmemGenericAllocationHandle) => |call| call.release_physical(handle);
    10020 [cuMemMap]
        (address: CUdeviceptr, bytes: usize, offset: usize, handle: CUmemGenericAllocationHandle, flags: c_ulonglong)
        => |call| call.map(address, bytes, offset, handle, flags);
    10020 [cuMemUnmap] (address: CUdeviceptr, bytes: usize) => |call| call.unmap(address, bytes);
    10020 [cuMemSetAccess] (address: CUdeviceptr, bytes: usize, grants: *const CUmemAccessDesc, count: usize)
        => |call| call.set_access(address, bytes, array(grants, count)?);
}

/// # Safety
///
/// `to` is null or can be written.
unsafe fn put_if_wanted<T>(to: *mut T, value: T) {
    if !to.is_null() {
        // SAFETY: the caller passes null or a writable pointer, and it is not null.
        unsafe { to.write(value) };
    }
}

/// # Safety
///
/// `to` is null or can be written.
unsafe fn put_text(to: *mut *const c_char, text: Option<&'static CStr>) -> Result {
    // SAFETY: the caller passes null or a writable pointer, as `out` requires.
    unsafe { out(to) }?.set(text.map_or(std::ptr::null(), CStr::as_ptr))?;
    text.map(drop).ok_or(failure(INVALID_VALUE))
}

/// # Safety
///
/// `string` is null or a C string.
unsafe fn text<'a>(string: *const c_char) -> Result<&'a [u8]> {
    // SAFETY: the caller's promise, and `array` refuses null.
    unsafe { array(string, 1).map(|_| CStr::from_ptr(string).to_bytes()) }
}

/// # Safety
///
/// Each array is null or as long as the count after it.
unsafe fn batch<'a>(
    to: *const usize,
    from: *const usize,
    sizes: *const usize,
    count: usize,
    attributes: *const CUmemcpyAttributes,
    starts: *const usize,
    attribute_count: usize,
) -> Result<Batch<'a>> {
    // SAFETY: the caller passes arrays of the lengths that it states.
    unsafe {
        Ok(Batch {
            to: array(to, count)?,
            from: array(from, count)?,
            sizes: array(sizes, count)?,
            attributes: array(attributes, attribute_count)?,
            starts: array(starts, attribute_count)?,
        })
    }
}
