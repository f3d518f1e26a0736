//! Kernels on `u32` elements, and the twins that stand in for them on the simulator.
//!
//! Thread `i` of the grid's x axis works on element `i`, if `i < n`. Arithmetic wraps.

use infermem_cudasim::{KernelLaunch, Sim};
use infermem_device::cuda::{Kernel, Module};
use infermem_device::{Device, Result};

pub const PTX: &str = include_str!("kernels.ptx");

pub struct Kernels {
    /// `(y, a: u32, n: u32)`: `y[i] = a + i`, plus the bytes of dynamic shared memory.
    pub fill: Kernel,
    /// `(x, y, a: u32, n: u32)`: `y[i] = a * x[i] + 1`.
    pub scale: Kernel,
    /// `(x, y, a: u32, n: u32)`: `y[i] = 31 * y[i] + a * x[i]`, so the order of two shows.
    pub mix: Kernel,
    /// `(y, struct { a, b, n })`: `y[i] = a * y[i] + b`.
    pub affine: Kernel,
}

impl Kernels {
    pub fn load(device: &Device) -> Result<Self> {
        let module = Module::from_ptx(device, PTX)?;
        Ok(Self {
            fill: module.kernel("fill")?,
            scale: module.kernel("scale")?,
            mix: module.kernel("mix")?,
            affine: module.kernel("affine")?,
        })
    }
}

pub fn register(sim: &Sim) {
    sim.register_kernel("fill", &[8, 4, 4], |launch| {
        let start = launch.u32(1).wrapping_add(launch.shared_memory_bytes());
        apply(launch, [0, 0], launch.u32(2), |i, _, _| start.wrapping_add(i));
    });
    sim.register_kernel("scale", &[8, 8, 4, 4], |launch| {
        let a = launch.u32(2);
        apply(launch, [0, 1], launch.u32(3), |_, x, _| a.wrapping_mul(x).wrapping_add(1));
    });
    sim.register_kernel("mix", &[8, 8, 4, 4], |launch| {
        let a = launch.u32(2);
        let mix = |_, x, y: u32| y.wrapping_mul(31).wrapping_add(a.wrapping_mul(x));
        apply(launch, [0, 1], launch.u32(3), mix);
    });
    sim.register_kernel("affine", &[8, 12], |launch| {
        let [a, b, n]: [u32; 3] = bytemuck::pod_read_unaligned(launch.parameter(1));
        apply(launch, [0, 0], n, |_, _, y| a.wrapping_mul(y).wrapping_add(b));
    });
}

/// Sets `y[i] = value(i, x[i], y[i])`, where `x` and `y` are the parameters at these places.
fn apply(launch: &KernelLaunch, [x, y]: [usize; 2], n: u32, value: impl Fn(u32, u32, u32) -> u32) {
    let n = n.min(launch.grid()[0].saturating_mul(launch.block()[0]));
    if n > 0 {
        let [xs, ys] = [x, y].map(|place| launch.read(launch.u64(place), 4 * n as usize));
        let at = |bytes: &[u8], i| bytemuck::pod_read_unaligned(&bytes[4 * i as usize..][..4]);
        let values = Vec::from_iter((0..n).map(|i| value(i, at(&xs, i), at(&ys, i))));
        launch.write(launch.u64(y), bytemuck::cast_slice(&values));
    }
}
