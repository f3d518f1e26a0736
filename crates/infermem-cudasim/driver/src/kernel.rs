//! Kernel launches: what is checked and copied at once, and what a running kernel may touch.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::ops::Range;

use crate::call::{Call, array};
use crate::error::{Fault, ILLEGAL_ADDRESS, LAUNCH_FAILED, Result, misuse, require};
use crate::kernel_abi::{Dims, RawLaunch, Window};
use crate::memory::Kind;
use crate::schedule::Work;
use crate::span::{READ, Side, Span, WRITE};
use crate::state::State;
use crate::types::*;

const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
const MAX_THREADS_PER_BLOCK: u32 = 1024;
/// More needs `cuFuncSetAttribute`, which is not simulated.
const MAX_SHARED_MEMORY_BYTES: u32 = 48 << 10;

/// A checked launch, with its own copy of the parameters.
#[derive(Clone)]
pub struct Kernel {
    function: CUfunction,
    pub context: CUcontext,
    dims: Dims,
    parameters: Vec<Vec<u8>>,
    seed: usize,
}

impl Kernel {
    /// The words of the parameters, any of which may be an address.
    pub fn words(&self) -> impl Iterator<Item = usize> {
        let words = self.parameters.iter().flat_map(|bytes| bytes.chunks_exact(size_of::<usize>()));
        words.filter_map(|word| word.try_into().ok()).map(usize::from_ne_bytes)
    }
}

fn check_dims(Dims { grid, block, shared_memory_bytes }: Dims) -> Result {
    let within = |dims: [u32; 3], most: [u32; 3]| (0..3).all(|i| (1..=most[i]).contains(&dims[i]));
    require!(within(grid, MAX_GRID), INVALID_VALUE, "a grid of {grid:?} blocks");
    require!(
        within(block, MAX_BLOCK) && block.iter().product::<u32>() <= MAX_THREADS_PER_BLOCK,
        INVALID_VALUE,
        "a block of {block:?} threads"
    );
    require!(
        shared_memory_bytes <= MAX_SHARED_MEMORY_BYTES,
        INVALID_VALUE,
        "{shared_memory_bytes} bytes of shared memory"
    );
    Ok(())
}

/// The buffer of parameters that an `extra` list names.
///
/// # Safety
///
/// `extra` is a list as `cuLaunchKernel` takes it.
unsafe fn packed<'a>(mut extra: *const *mut c_void) -> Result<&'a [u8]> {
    let (mut buffer, mut bytes) = (std::ptr::null(), 0);
    // SAFETY: the caller's promise: each key but the last is followed by its value.
    unsafe {
        loop {
            match *extra as usize {
                CU_LAUNCH_PARAM_END_AS_INT => return array(buffer, bytes),
                CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT => buffer = (*extra.add(1)).cast(),
                CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT => bytes = array((*extra.add(1)).cast(), 1)?[0],
                key => return Err(misuse(crate::error::INVALID_VALUE, format!("extra key {key}"))),
            }
            extra = extra.add(2);
        }
    }
}

impl Call {
    /// # Safety
    ///
    /// The pointers in `launch` are null or as `cuLaunchKernel` takes them.
    pub unsafe fn kernel(&self, launch: &CUDA_KERNEL_NODE_PARAMS_v1) -> Result<Kernel> {
        let function = self.function(launch.func)?;
        let dims = Dims {
            grid: [launch.gridDimX, launch.gridDimY, launch.gridDimZ],
            block: [launch.blockDimX, launch.blockDimY, launch.blockDimZ],
            shared_memory_bytes: launch.sharedMemBytes,
        };
        check_dims(dims)?;
        let (layout, pointers, extra) = (&function.layout, launch.kernelParams, launch.extra);
        require!(
            pointers.is_null() || extra.is_null(),
            INVALID_VALUE,
            "parameters given both ways"
        );
        // SAFETY: the caller's promise, and `array` refuses null.
        let parameters = unsafe {
            if layout.is_empty() {
                Vec::new()
            } else if extra.is_null() {
                let pairs = array(pointers, layout.len())?.iter().zip(layout);
                let copies =
                    pairs.map(|(at, place)| Ok(array(at.cast::<u8>(), place.len())?.to_vec()));
                copies.collect::<Result<_>>()?
            } else {
                let (buffer, needed) = (packed(extra)?, layout[layout.len() - 1].end);
                let given = buffer.len();
                require!(
                    given == needed,
                    INVALID_VALUE,
                    "{given} bytes of parameters, not {needed}"
                );
                layout.iter().map(|place| buffer[Range::clone(place)].to_vec()).collect()
            }
        };
        // Not drawn from the schedule's generator, so that a launch leaves the schedule as it is.
        let seed = self.random.0.clone().usize(..);
        Ok(Kernel { function: launch.func, context: function.context, dims, parameters, seed })
    }

    /// # Safety
    ///
    /// As for [`kernel`](Self::kernel).
    pub unsafe fn launch_kernel(
        &mut self,
        launch: &CUDA_KERNEL_NODE_PARAMS_v1,
        stream: CUstream,
    ) -> Result {
        let stream = self.stream_for_work(stream)?;
        // SAFETY: the caller promises that the launch's pointers are valid.
        let kernel = unsafe { self.kernel(launch) }?;
        let same = kernel.context == self.streams[&stream].context;
        require!(same, INVALID_HANDLE, "the function and the stream belong to different contexts");
        self.submit(stream, Work::Kernel(kernel))
    }
}

/// Memory as a running kernel sees it.
struct Memory<'a> {
    state: &'a State,
    device: CUdevice,
    first_fault: Option<Fault>,
}

impl Memory<'_> {
    fn check(&self, address: usize, bytes: usize, needed: u32) -> Result<Span> {
        let span = self.state.resolve(Side::Device(address), bytes, needed, self.device)?;
        self.state.check_still_there(&span)?;
        for (start, _) in span.regions() {
            let region = &self.state.regions[&start];
            let reachable = match region.kind {
                Kind::Mapping => region.grants(self.device, needed),
                kind => kind.host_can_read() || region.device == self.device,
            };
            require!(reachable, ILLEGAL_ADDRESS, "{start:#x} is out of this device's reach");
        }
        Ok(span)
    }
}

/// # Safety
///
/// `memory` is that of the launch in progress, and `buffer` is valid for `bytes`.
unsafe extern "C" fn access<const NEEDED: u32>(
    memory: *mut c_void,
    address: usize,
    buffer: *mut u8,
    bytes: usize,
) {
    // SAFETY: the caller's promise, and the span is used only once it is checked.
    unsafe {
        let memory = &mut *memory.cast::<Memory>();
        match memory.check(address, bytes, NEEDED) {
            _ if bytes == 0 => {}
            Ok(span) if NEEDED == READ => buffer.copy_from(span.read().as_ptr(), bytes),
            Ok(span) => span.write(buffer),
            Err(fault) => _ = memory.first_fault.get_or_insert(fault),
        }
    }
}

/// # Safety
///
/// `memory` is that of the launch in progress.
unsafe extern "C" fn locate(
    memory: *mut c_void,
    address: usize,
    bytes: usize,
    is_write: bool,
) -> Window {
    // SAFETY: `memory` is that of the launch in progress, which runs on this thread.
    let memory = unsafe { &mut *memory.cast::<Memory>() };
    if let Err(fault) = memory.check(address, bytes, if is_write { WRITE } else { READ }) {
        memory.first_fault.get_or_insert(fault);
        return Window::default();
    }
    memory.state.region_at(address).map_or_else(Window::default, |(address, region)| Window {
        address,
        len_bytes: region.bytes,
        host_address: region.data,
    })
}

/// # Safety
///
/// `memory` is that of the launch in progress, and `rule` is a C string.
unsafe extern "C" fn report_violation(memory: *mut c_void, rule: *const c_char) {
    // SAFETY: the caller passes the memory of the launch in progress, and a C string.
    let (memory, rule) = unsafe { (&mut *memory.cast::<Memory>(), CStr::from_ptr(rule)) };
    memory.first_fault.get_or_insert(misuse(LAUNCH_FAILED, rule.to_string_lossy()));
}

impl State {
    pub fn run_kernel(&self, kernel: &Kernel) -> Result {
        let function = self.function(kernel.function)?;
        let device = self.contexts[&function.context].device;
        let mut memory = Memory { state: self, device, first_fault: None };
        let parameters = kernel.parameters.concat();
        let launch = RawLaunch {
            dims: kernel.dims,
            parameters: parameters.as_ptr(),
            seed: kernel.seed,
            memory: (&raw mut memory).cast(),
            read: access::<READ>,
            write: access::<WRITE>,
            locate,
            report_violation,
        };
        // SAFETY: the function is compiled in or was registered by the test, and the launch's
        // pointers outlive the call.
        let returned =
            unsafe { (function.registration.run)(function.registration.number, &launch) };
        let name = &function.name;
        match memory.first_fault.and_then(|fault| fault.violation) {
            Some(rule) => Err(misuse(ILLEGAL_ADDRESS, format!("kernel `{name}`: {rule}"))),
            None if returned => Ok(()),
            None => Err(misuse(LAUNCH_FAILED, format!("kernel `{name}` panicked"))),
        }
    }
}
