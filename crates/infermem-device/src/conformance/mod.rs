//! The behaviour that every back end and wrapper must have, as checks to call from a test.
//!
//! ```
//! infermem_device::conformance::run(infermem_device::Device::host);
//! ```

mod memory;
mod ordering;
mod transfers;

use std::panic::{AssertUnwindSafe, catch_unwind};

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
    let mut attempt = |name: String, check: &dyn Fn(&Device) -> Result<()>| {
        let outcome = catch_unwind(AssertUnwindSafe(|| check(&new_device())));
        if let Err(error) = outcome.unwrap_or_else(|payload| Err(Error::from_panic(&*payload))) {
            failures.push(match error {
                Error::Panicked { message } => format!("{name}: {message}"),
                other => format!("{name}: {other}"),
            });
        }
    };
    for (name, check) in memory::CHECKS.iter().chain(ordering::CHECKS) {
        attempt((*name).to_owned(), check);
    }
    for (name, check) in transfers::CHECKS {
        for mode in [StreamMode::Inline, StreamMode::Queued] {
            attempt(format!("{name} ({mode:?})"), &|device| {
                let stream = device.stream(mode)?;
                check(&stream).and(stream.synchronize())
            });
        }
    }
    assert!(failures.is_empty(), "the back end does not conform:\n{}", failures.join("\n"));
}

fn bytes_of(stream: &Stream, buffer: &crate::Buffer) -> Result<Vec<u8>> {
    buffer.typed()?.to_vec(stream)
}
