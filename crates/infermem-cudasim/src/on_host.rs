//! What a test target with no driver has in place of [`runners!`](crate::runners!), so that it can share
//! modules with a target for CUDA. Each runner calls its test once.

pub use self::{once as seeded, once as thoroughly};

/// Runs `test`.
pub fn once(test: impl FnOnce()) {
    test();
}

/// Stands for CUDA's wait for dropped streams, which these targets do not need.
pub fn settle() {}
