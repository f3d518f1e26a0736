//! Tests through the public API.

mod allocations;
mod auto_traits;
mod baseline;
mod capture;
mod checking;
mod edges;
mod host;
mod intermediates;
mod plan;
mod recorder;
mod updates;

use infermem_graph::HostKernel;

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// `y = 3y + x + bias`, which gives another result if launches are reordered, lost or repeated.
fn mix() -> HostKernel {
    HostKernel::new("mix", |args| {
        let (x, bias, y): (&[u32], u32, &mut [u32]) = args.unpack()?;
        y.iter_mut().zip(x).for_each(|(y, &x)| *y = mixed(x, bias, *y));
        Ok(())
    })
}

fn mixed(x: u32, bias: u32, y: u32) -> u32 {
    y.wrapping_mul(3).wrapping_add(x).wrapping_add(bias)
}
