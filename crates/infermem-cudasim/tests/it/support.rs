//! Short ways to call the driver.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::mpsc::{Sender, channel};
use std::thread;

use infermem_cudasim::Sim;
use libloading::Library;

pub const SEEDS: Range<u64> = 0..32;
pub const INVALID_VALUE: u32 = 1;
pub const OUT_OF_MEMORY: u32 = 2;
pub const INVALID_CONTEXT: u32 = 201;
pub const INVALID_HANDLE: u32 = 400;
pub const NOT_READY: u32 = 600;
pub const NOT_SUPPORTED: u32 = 801;

pub fn symbol(name: &str) -> usize {
    // SAFETY: a `Sim` has loaded the simulator under this name.
    static DRIVER: LazyLock<Library> =
        LazyLock::new(|| unsafe { Library::new("libcuda.so") }.unwrap());
    // SAFETY: the symbol is only read as an address.
    *unsafe { DRIVER.get::<usize>(name) }.unwrap()
}

pub fn call(name: &str, arguments: &[usize]) -> u32 {
    type W = usize;
    type Function = unsafe extern "C" fn(W, W, W, W, W, W, W, W, W, W, W) -> u32;
    let [a, b, c, d, e, f, g, h, i, j, k] =
        std::array::from_fn(|i| arguments.get(i).copied().unwrap_or(0));
    // SAFETY: every parameter is an integer or a pointer, which Linux passes in a word of its own,
    // and a callee ignores spare ones. The tests pass pointers that are valid or are refused.
    unsafe { std::mem::transmute::<usize, Function>(symbol(name))(a, b, c, d, e, f, g, h, i, j, k) }
}

/// Calls an entry point and gives its result code.
macro_rules! cu {
    ($name:ident($($argument:expr),*)) => {
        crate::support::call(stringify!($name), &[$($argument as usize),*])
    };
}

/// Calls an entry point that must succeed.
macro_rules! ok {
    ($($call:tt)*) => { assert_eq!(cu!($($call)*), 0, stringify!($($call)*)) };
}

/// Calls an entry point whose first parameter is its result, and gives that.
macro_rules! get {
    ($name:ident($($argument:expr),*)) => {{
        let mut result = 0_usize;
        ok!($name(&raw mut result $(, $argument)*));
        result
    }};
}

/// Calls an entry point whose first parameter is its result, and gives only its result code.
macro_rules! attempt {
    ($name:ident($($argument:expr),*)) => { cu!($name([0_usize].as_mut_ptr() $(, $argument)*)) };
}

/// A simulator with a context on the first device.
pub fn start(seed: u64) -> Sim {
    let sim = Sim::start(seed);
    ok!(cuInit(0));
    get!(cuCtxCreate_v2(0, 0));
    sim
}

/// Checks that a call gave `expected`, and broke exactly one rule, which mentions `words`.
#[track_caller]
pub fn broke(sim: &Sim, code: u32, expected: u32, words: &str) {
    let violations = sim.take_violations();
    assert!(matches!(&violations[..], [only] if only.contains(words)), "{violations:?}");
    assert_eq!(code, expected);
}

pub fn context() -> usize {
    get!(cuCtxGetCurrent())
}

/// Runs `run` on a new thread that has this one's context.
pub fn on_another_thread<T: Send>(run: impl FnOnce() -> T + Send) -> T {
    let context = context();
    let bound = || {
        ok!(cuCtxSetCurrent(context));
        run()
    };
    thread::scope(|scope| scope.spawn(bound).join().unwrap())
}

/// A stream that does not take turns with the legacy one.
pub fn stream() -> usize {
    get!(cuStreamCreate(1))
}

pub fn record(stream: usize) -> usize {
    let event = get!(cuEventCreate(0));
    ok!(cuEventRecord(event, stream));
    event
}

/// Reads through a stream, after its earlier work.
pub fn download(address: usize, bytes: usize, stream: usize) -> Vec<u8> {
    let mut host = vec![0; bytes];
    ok!(cuMemcpyDtoHAsync_v2(host.as_mut_ptr(), address, bytes, stream));
    host
}

/// The first byte of pinned or managed memory.
pub fn peek(address: usize) -> u8 {
    // SAFETY: the tests pass live memory that the host may read.
    unsafe { (address as *const u8).read_volatile() }
}

pub fn poke(address: usize, value: u8) {
    // SAFETY: the tests pass live memory that the host may write.
    unsafe { (address as *mut u8).write_volatile(value) }
}

/// Whether the host could read an address, found without faulting.
pub fn host_can_read(address: usize) -> bool {
    let (_reader, writer) = std::io::pipe().unwrap();
    // SAFETY: the kernel checks the address, and fails if it cannot be read.
    unsafe {
        libc::write(std::os::fd::AsRawFd::as_raw_fd(&writer), address as *const c_void, 1) == 1
    }
}

pub fn launch(stream: usize, function: impl FnOnce() + Send + 'static) {
    unsafe extern "C" fn run(data: *mut Box<dyn FnOnce() + Send>) {
        // SAFETY: `data` is the box below, and a host function runs once.
        (unsafe { Box::from_raw(data) })();
    }
    let data = Box::into_raw(Box::new(Box::new(function) as Box<dyn FnOnce() + Send>));
    ok!(cuLaunchHostFunc(stream, run as *const (), data));
}

/// Blocks a stream until the result is dropped.
pub fn hold(stream: usize) -> Sender<()> {
    let (sender, receiver) = channel();
    launch(stream, move || receiver.iter().for_each(drop));
    sender
}
