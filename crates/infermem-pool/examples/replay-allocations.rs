//! Replays a trace of `id,lower,upper,size` rows through the caching allocator, on one stream of
//! the host, and prints the peaks as JSON. The memory is mapped and never touched.
//! A second argument repeats the trace.

use std::collections::HashMap;
use std::error::Error;
use std::io::Write;
use std::{env, io};

use infermem_device::{Device, HostBackend, StreamMode, Tracked};
use infermem_pool::caching::CachingAllocator;

fn main() -> Result<(), Box<dyn Error>> {
    let path = env::args_os().nth(1).ok_or("usage: replay-allocations FILE.csv [PASSES]")?;
    let num_passes = env::args().nth(2).map_or(Ok(1), |passes| passes.parse())?;
    let mut steps = Vec::new();
    for (row, cells) in csv::Reader::from_path(path)?.deserialize().enumerate() {
        let (id, lower, upper, size): (String, u64, u64, usize) = cells?;
        if lower >= upper {
            return Err(format!("the buffer `{id}` is never live").into());
        }
        // `None` sorts first, so at any one time the frees come before the allocations.
        steps.extend([(lower, Some(size), row), (upper, None, row)]);
    }
    steps.sort_unstable();

    let tracked = Tracked::new(HostBackend::new());
    let device = Device::new(tracked.clone());
    let (stream, allocator) = (device.stream(StreamMode::Inline)?, CachingAllocator::new(&device)?);
    let mut live = HashMap::new();
    for (_, size, row) in steps.repeat(num_passes) {
        match size {
            Some(size) => live.insert(row, allocator.alloc(&stream, size, "trace")?),
            None => live.remove(&row),
        };
    }
    // The reserved bytes are the device's own count.
    let (live, reserved) = (allocator.stats().peak_live_bytes, tracked.stats().peak_reserved_bytes);
    writeln!(io::stdout(), r#"{{"peak_live_bytes":{live},"peak_reserved_bytes":{reserved}}}"#)?;
    Ok(())
}
