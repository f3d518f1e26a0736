//! Host functions that stand in for kernels.

#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::control::ask;
use crate::kernel_abi::{RawLaunch, RunKernel};

struct Kernel {
    parameter_bytes: Vec<usize>,
    body: Box<dyn Fn(&KernelLaunch) + Send + Sync>,
}

fn kernels() -> MutexGuard<'static, Vec<Arc<Kernel>>> {
    static KERNELS: Mutex<Vec<Arc<Kernel>>> = Mutex::new(Vec::new());
    KERNELS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn register(
    name: &str,
    parameter_bytes: &[usize],
    body: Box<dyn Fn(&KernelLaunch) + Send + Sync>,
) {
    let number = {
        let mut kernels = kernels();
        kernels.push(Arc::new(Kernel { parameter_bytes: parameter_bytes.to_vec(), body }));
        kernels.len() - 1
    };
    let sizes: String = parameter_bytes.iter().map(|bytes| format!(" {bytes}")).collect();
    ask(&format!("kernel {name} {} {number}{sizes}", run as RunKernel as usize));
}

/// Drops the kernels, once the driver has forgotten them.
pub(crate) fn forget_all() {
    let _dropped_after_the_lock = std::mem::take(&mut *kernels());
}

extern "C" fn run(number: usize, raw: &RawLaunch) -> bool {
    catch_unwind(AssertUnwindSafe(|| {
        let kernel = Arc::clone(&kernels()[number]);
        (kernel.body)(&KernelLaunch { raw, parameter_bytes: &kernel.parameter_bytes });
    }))
    .is_ok()
}

/// What a kernel from [`Sim::register_kernel`](crate::Sim::register_kernel) is given. One call
/// does the work of the whole grid.
#[derive(Debug)]
pub struct KernelLaunch<'a> {
    raw: &'a RawLaunch,
    parameter_bytes: &'a [usize],
}

impl KernelLaunch<'_> {
    /// The number of blocks in x, y and z.
    pub fn grid(&self) -> [u32; 3] {
        self.raw.dims.grid
    }

    /// The number of threads of a block in x, y and z.
    pub fn block(&self) -> [u32; 3] {
        self.raw.dims.block
    }

    /// The number of threads in the whole grid.
    pub fn num_threads(&self) -> u64 {
        self.grid().into_iter().chain(self.block()).fold(1, |all, n| all.saturating_mul(n.into()))
    }

    /// The dynamic shared memory of a block.
    pub fn shared_memory_bytes(&self) -> u32 {
        self.raw.dims.shared_memory_bytes
    }

    /// A parameter, as it was when the launch was queued or its node was last set.
    ///
    /// # Panics
    ///
    /// If the kernel has no such parameter.
    pub fn parameter(&self, index: usize) -> &[u8] {
        let bytes = self.parameter_bytes[index];
        let offset = self.parameter_bytes[..index].iter().sum();
        // SAFETY: the driver passes parameters of the registered sizes, end to end.
        unsafe { std::slice::from_raw_parts(self.raw.parameters.add(offset), bytes) }
    }

    /// A parameter of 4 bytes.
    ///
    /// # Panics
    ///
    /// If it is missing or has another size.
    pub fn u32(&self, index: usize) -> u32 {
        u32::from_ne_bytes(self.parameter(index).try_into().expect("a parameter of 4 bytes"))
    }

    /// A parameter of 8 bytes, such as an address.
    ///
    /// # Panics
    ///
    /// If it is missing or has another size.
    pub fn u64(&self, index: usize) -> u64 {
        u64::from_ne_bytes(self.parameter(index).try_into().expect("a parameter of 8 bytes"))
    }

    /// Reads memory. If the device could not, that is a violation and the bytes are zeros.
    pub fn read(&self, address: u64, bytes: usize) -> Vec<u8> {
        let mut data = vec![0; bytes];
        // SAFETY: the launch is in progress, and `data` has room for `bytes`.
        unsafe { (self.raw.read)(self.raw.memory, address as usize, data.as_mut_ptr(), bytes) };
        data
    }

    /// Writes memory. If the device could not, that is a violation and nothing is written.
    pub fn write(&self, address: u64, data: &[u8]) {
        let from = data.as_ptr().cast_mut();
        // SAFETY: the launch is in progress, and `write` only reads the buffer.
        unsafe { (self.raw.write)(self.raw.memory, address as usize, from, data.len()) };
    }
}
