//! Installation where functions cannot be patched.

use std::env::consts::{ARCH, OS};

use crate::InstallError;

/// Claims so, in order that callers hear of the lack of support rather than wait for a driver.
pub(crate) fn is_driver_loaded() -> bool {
    true
}

pub(crate) fn install() -> Result<(), InstallError> {
    Err(InstallError::Unsupported { arch: ARCH, os: OS })
}

pub(crate) fn without_cancellation(run: impl FnOnce()) {
    run();
}
