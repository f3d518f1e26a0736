//! The types and constants of `cuda_runtime_api.h` that the simulator uses.

use std::ffi::c_uint;

c_items! {
    type cudaError_t = c_uint;
    type cudaStream_t = usize;

    const cudaErrorInvalidValue: cudaError_t = 1;
    const cudaErrorInitializationError: cudaError_t = 3;
    const cudaErrorInsufficientDriver: cudaError_t = 35;
    const cudaErrorCallRequiresNewerDriver: cudaError_t = 36;
}
