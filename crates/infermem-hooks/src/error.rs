//! Why the hooks could not be installed.

/// Why the hooks could not be installed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InstallError {
    /// Functions cannot be patched on this platform.
    #[error("CUDA allocation hooks need x86-64 Linux with glibc, and this is {arch} {os}")]
    #[non_exhaustive]
    Unsupported {
        /// The architecture of this build.
        arch: &'static str,
        /// The operating system of this build.
        os: &'static str,
    },
    /// There is no usable driver.
    #[error("there is no CUDA driver to hook: {cause}")]
    #[non_exhaustive]
    NoDriver {
        /// What the dynamic loader said.
        cause: String,
    },
    /// One of the driver's functions could not be redirected.
    #[error("cannot hook {symbol} in the CUDA driver: {cause}")]
    #[non_exhaustive]
    Patch {
        /// The function's name.
        symbol: &'static str,
        /// What stood in the way.
        cause: String,
    },
}
