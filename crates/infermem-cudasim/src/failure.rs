//! Which driver calls to fail.

/// A plan for [`Sim::fail`](crate::Sim::fail). A call that fails has no other effect.
///
/// By default one call fails: with `CUDA_ERROR_OUT_OF_MEMORY` if it allocates, and otherwise with
/// `CUDA_ERROR_UNKNOWN`. `cuGetErrorName` and `cuGetErrorString` count only when they are named.
#[derive(Clone, Debug)]
#[must_use]
pub struct Failure {
    skip: u64,
    times: u64,
    code: u32,
    spare_releases: bool,
    only: String,
}

impl Failure {
    /// Fails the `n`th call from now. The next call is number 1.
    ///
    /// # Panics
    ///
    /// If `n` is 0.
    pub fn nth(n: u64) -> Self {
        let skip = n.checked_sub(1).expect("calls are numbered from 1");
        Self { skip, times: 1, code: 0, spare_releases: false, only: String::new() }
    }

    /// Counts only calls to one entry point. `"cuMemAlloc"` covers its `_v2` and `_ptsz` forms.
    pub fn of(self, name: &str) -> Self {
        Self { only: name.to_owned(), ..self }
    }

    /// Fails with this `CUresult`.
    pub fn with_code(self, code: u32) -> Self {
        Self { code, ..self }
    }

    /// Also fails every counted call after that one.
    pub fn onwards(self) -> Self {
        Self { times: u64::MAX, ..self }
    }

    /// Leaves out calls that free, destroy, release, unmap, unregister, unload, pop or end a
    /// capture. Failing one of those leaks unless the caller tries again.
    pub fn sparing_releases(self) -> Self {
        Self { spare_releases: true, ..self }
    }

    pub(crate) fn request(&self) -> String {
        let Self { skip, times, code, spare_releases, only } = self;
        format!("fail {skip} {times} {code} {spare_releases} {only}")
    }
}
