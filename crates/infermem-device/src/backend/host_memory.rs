//! How much memory the host has, for back ends that allocate host or pinned memory.

use std::fs;
use std::sync::{Arc, OnceLock};

use crate::{Error, MemoryInfo, Result};

pub(crate) fn read() -> Result<MemoryInfo> {
    let operation = "reading the host's memory size";
    if cfg!(not(target_os = "linux")) {
        return Err(Error::Unsupported { operation });
    }
    let meminfo = fs::read_to_string("/proc/meminfo")
        .map_err(|cause| Error::Backend { operation, cause: Arc::new(cause) })?;
    let cgroup = |name| fs::read_to_string(format!("/sys/fs/cgroup/{name}")).unwrap_or_default();
    parse(&meminfo, &cgroup("memory.max"), &cgroup("memory.stat"))
        .ok_or(Error::Unsupported { operation })
}

/// All the memory of the machine or container. A larger request is [`Error::TooLarge`].
pub fn capacity_bytes() -> usize {
    static CAPACITY_BYTES: OnceLock<usize> = OnceLock::new();
    let most = isize::MAX as usize;
    *CAPACITY_BYTES.get_or_init(|| read().map_or(most, |info| info.total_bytes.min(most)))
}

/// The error for host memory that was refused, with what is free now.
pub fn out_of_memory(requested_bytes: usize) -> Error {
    Error::OutOfMemory { requested_bytes, free_bytes: read().map_or(0, |info| info.free_bytes) }
}

/// The machine's memory, cut down to the container's limit if there is one.
fn parse(meminfo: &str, cgroup_max: &str, cgroup_stat: &str) -> Option<MemoryInfo> {
    let total_bytes = field(meminfo, "MemTotal:")?.saturating_mul(1024);
    let free_bytes = field(meminfo, "MemAvailable:")?.saturating_mul(1024);
    let limit_bytes = cgroup_max.trim().parse().unwrap_or(usize::MAX);
    // The page cache is left out of the container's use, since it gives way to allocations.
    let left_bytes = limit_bytes.saturating_sub(field(cgroup_stat, "anon ").unwrap_or(0));
    Some(MemoryInfo::new(free_bytes.min(left_bytes), total_bytes.min(limit_bytes)))
}

fn field(text: &str, name: &str) -> Option<usize> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEMINFO: &str = "MemTotal:  100 kB\nMemFree:  10 kB\nMemAvailable:  60 kB\n";

    #[test]
    fn without_a_container_limit_the_machine_counts() {
        assert_eq!(parse(MEMINFO, "max\n", "anon 5\n"), Some(MemoryInfo::new(61_440, 102_400)));
    }

    #[test]
    fn a_container_limit_caps_both_figures() {
        let stat = "anon_thp 7\nanon 1000\nfile 3000\n";
        assert_eq!(parse(MEMINFO, "4096\n", stat), Some(MemoryInfo::new(3096, 4096)));
    }
}
