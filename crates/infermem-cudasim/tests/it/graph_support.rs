//! A kernel, the parameters of nodes as words, and short ways to capture.

use std::ffi::CStr;

use infermem_cudasim::Sim;

use crate::support::*;

pub const ILLEGAL_STATE: u32 = 401;
pub const UNSUPPORTED: u32 = 900;
pub const INVALIDATED: u32 = 901;
pub const GLOBAL: u32 = 0;
pub const THREAD_LOCAL: u32 = 1;
pub const RELAXED: u32 = 2;

pub const PTX: &CStr = c"// .entry ghost()
.version 8.0
.target sm_90
.visible .entry step(.param .u64 .ptr .global .align 1 data, /* a digit */ .param .u32 digit) { ret; }
.visible .entry mixed(.param .u8 flag, .param .align 16 .b8 record[24], .param .f32 scale) { ret; }
.visible .entry bare() { ret; }";

/// The module and its `step`, which appends a decimal digit to a byte, so that order shows.
pub fn load(sim: &Sim) -> (usize, usize) {
    sim.register_kernel("step", &[8, 4], |launch| {
        let byte = launch.read(launch.u64(0), 1)[0];
        launch.write(launch.u64(0), &[byte.wrapping_mul(10).wrapping_add(launch.u32(1) as u8)]);
    });
    let module = get!(cuModuleLoadData(PTX.as_ptr()));
    (module, get!(cuModuleGetFunction(module, c"step".as_ptr())))
}

pub fn step(function: usize, data: usize, digit: u32, stream: usize) -> u32 {
    let pointers = [&raw const data as usize, &raw const digit as usize];
    cu!(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, pointers.as_ptr(), 0))
}

/// Calls `with` on the address of `CUDA_KERNEL_NODE_PARAMS` for `step`, in either version.
pub fn step_node<T>(function: usize, data: usize, digit: u32, with: impl Fn(usize) -> T) -> T {
    const ONES: usize = 1 << 32 | 1;
    let pointers = [&raw const data as usize, &raw const digit as usize];
    let node = [function, ONES, ONES, ONES, 0, pointers.as_ptr() as usize, 0, 0, 0];
    with(node.as_ptr() as usize)
}

/// `CUDA_MEMCPY3D` between unified addresses.
pub fn copy_node(to: usize, from: usize, bytes: usize) -> [usize; 25] {
    let mut node = [0; 25];
    (node[4], node[6], node[15], node[17]) = (4, from, 4, to);
    node[22..].copy_from_slice(&[bytes, 1, 1]);
    node
}

/// `CUDA_MEMSET_NODE_PARAMS`.
pub fn memset_node(to: usize, value: usize, element: usize, width: usize) -> [usize; 5] {
    [to, 0, element << 32 | value, width, 1]
}

/// Device memory that holds zeros.
pub fn zeros(bytes: usize) -> usize {
    let memory = get!(cuMemAlloc_v2(bytes));
    ok!(cuMemsetD8_v2(memory, 0, bytes));
    ok!(cuCtxSynchronize());
    memory
}

pub fn instantiate(graph: usize) -> usize {
    get!(cuGraphInstantiateWithFlags(graph, 0))
}

/// A new stream that is capturing.
pub fn capturing(mode: u32) -> usize {
    let stream = stream();
    ok!(cuStreamBeginCapture_v2(stream, mode));
    stream
}

/// The result code and the graph.
pub fn try_end(stream: usize) -> (u32, usize) {
    let mut graph = 1_usize;
    (cu!(cuStreamEndCapture(stream, &raw mut graph)), graph)
}

#[track_caller]
pub fn end(stream: usize) -> usize {
    let (code, graph) = try_end(stream);
    assert_eq!(code, 0);
    graph
}

pub fn status(stream: usize) -> u32 {
    let mut status = 9_u32;
    ok!(cuStreamIsCapturing(stream, &raw mut status));
    status
}

pub fn nodes(graph: usize) -> Vec<usize> {
    let mut count = 0_usize;
    ok!(cuGraphGetNodes(graph, 0, &raw mut count));
    let mut nodes = vec![1_usize; count + 1];
    count += 1;
    ok!(cuGraphGetNodes(graph, nodes.as_mut_ptr(), &raw mut count));
    assert_eq!((nodes.pop(), nodes.len()), (Some(0), count));
    nodes
}

pub fn node_types(graph: usize) -> Vec<u32> {
    let type_of = |node| {
        let mut kind = 99_u32;
        ok!(cuGraphNodeGetType(node, &raw mut kind));
        kind
    };
    nodes(graph).into_iter().map(type_of).collect()
}
