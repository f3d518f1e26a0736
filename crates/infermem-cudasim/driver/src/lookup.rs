//! `cuGetProcAddress`.

use crate::call::{Call, is_per_thread};
use crate::error::{INVALID_VALUE, Result, failure, require};
use crate::exports::ENTRIES;
use crate::types::*;

/// A name without its version and stream suffixes.
pub fn base_name(name: &str) -> &str {
    name.split_once('_').map_or(name, |(base, _)| base)
}

impl Call {
    /// The newest form of a function that `version` has, or null, and the status of the search.
    pub fn look_up(&self, base: &[u8], version: i32, flags: u64) -> Result<(usize, u32)> {
        require!(
            flags <= CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM,
            INVALID_VALUE,
            "unknown flags {flags:#x}"
        );
        if version > self.version {
            return Err(failure(INVALID_VALUE));
        }
        let per_thread = flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
        let forms = ENTRIES.iter().filter(|entry| {
            base_name(entry.name).as_bytes() == base
                && entry.since <= self.version
                && (per_thread || !is_per_thread(entry.name))
        });
        let old_enough = forms.clone().filter(|entry| entry.since <= version);
        Ok(match old_enough.max_by_key(|entry| (entry.since, is_per_thread(entry.name))) {
            Some(entry) => ((entry.address)(), CU_GET_PROC_ADDRESS_SUCCESS),
            None if forms.count() > 0 => (0, CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT),
            None => (0, CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND),
        })
    }
}
