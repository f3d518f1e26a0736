//! The behaviour that every back end and wrapper must have, as checks to call from a test.
//!
//! ```
//! infermem_device::conformance::run(infermem_device::Device::host);
//! ```

mod memory;
mod ordering;
mod pages;
mod pieces;
mod transfers;

use crate::error::catch_panic;
use crate::{Device, Error, Result, Stream, StreamMode};

type Check<T> = (&'static str, fn(&T) -> Result<()>);

/// Pairs functions with their names.
macro_rules! checks {
    ($($check:ident),* $(,)?) => { &[$((stringify!($check), $check)),*] };
}
use checks;

/// Runs every check, each on a new device, which needs 300 MiB free. Everything that a check
/// allocated has been freed when this returns.
///
/// # Panics
///
/// If any check fails, with the name and the cause of each that did.
pub fn run(new_device: impl Fn() -> Device) {
    let mut failures = Vec::new();
    for_each(|name, check| match check(&new_device()) {
        Ok(()) => {}
        Err(Error::Panicked { message }) => failures.push(format!("{name}: {message}")),
        Err(other) => failures.push(format!("{name}: {other}")),
    });
    assert!(failures.is_empty(), "the back end does not conform:\n{}", failures.join("\n"));
}

/// Hands each check to `visit` with its name, for a test that runs them its own way, such as many
/// times under faults. A check returns its failed assertion as [`Error::Panicked`].
pub fn for_each(mut visit: impl FnMut(&str, &dyn Fn(&Device) -> Result<()>)) {
    for (name, check) in memory::CHECKS.iter().chain(ordering::CHECKS).chain(pages::CHECKS) {
        visit(name, &|device| catch_panic(|| check(device)));
    }
    for (name, check) in transfers::CHECKS.iter().chain(pieces::CHECKS) {
        for mode in [StreamMode::Inline, StreamMode::Queued] {
            visit(&format!("{name} ({mode:?})"), &|device| {
                let stream = device.stream(mode)?;
                catch_panic(|| check(&stream)).and(stream.synchronize())
            });
        }
    }
}

fn bytes_of(stream: &Stream, buffer: &crate::Buffer) -> Result<Vec<u8>> {
    buffer.typed()?.to_vec(stream)
}
