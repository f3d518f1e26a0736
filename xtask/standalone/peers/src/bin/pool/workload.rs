//! Sequences of allocations and frees, in units of 256 bytes.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const UNIT_BYTES: u64 = 256;

/// A slot holds one live allocation, and is reused so that the harness stays in cache.
#[derive(Clone, Copy)]
pub enum Step {
    Allocate { slot: u32, size: u32 },
    Free { slot: u32 },
}

/// It frees all that it allocates, so it can be replayed on the same allocator.
pub struct Workload {
    pub name: String,
    pub steps: Vec<Step>,
    pub num_slots: usize,
    pub peak_live: u64,
}

/// Live over `lower..upper`.
struct Buffer {
    lower: u64,
    upper: u64,
    size: u32,
}

impl Workload {
    /// 20,000 live sizes, log-uniform from 256 bytes to 1 MiB, of which a random one is replaced.
    pub fn mixed() -> Self {
        const NUM_LIVE: usize = 20_000;
        const NUM_REPLACED: u64 = 200_000;
        let mut rng = fastrand::Rng::with_seed(1);
        let buffer = |rng: &mut fastrand::Rng, lower| {
            let bits = rng.u32(0..12);
            Buffer { lower, upper: NUM_REPLACED + 1, size: rng.u32(1 << bits..2 << bits) }
        };
        let mut buffers: Vec<_> = (0..NUM_LIVE).map(|_| buffer(&mut rng, 0)).collect();
        let mut live = Vec::from_iter(0..NUM_LIVE);
        for time in 1..=NUM_REPLACED {
            let replaced = std::mem::replace(&mut live[rng.usize(..NUM_LIVE)], buffers.len());
            buffers[replaced].upper = time;
            buffers.push(buffer(&mut rng, time));
        }
        Self::new("mixed, 20,000 live".into(), &buffers)
    }

    /// Every CSV file under `folder`, in order of path.
    pub fn read_all(folder: &Path) -> Result<Vec<Self>> {
        let mut folders = vec![folder.to_owned()];
        let mut paths = Vec::new();
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(&folder).with_context(|| folder.display().to_string())? {
                let path = entry?.path();
                if path.is_dir() {
                    folders.push(path);
                } else if path.extension().is_some_and(|extension| extension == "csv") {
                    paths.push(path);
                }
            }
        }
        ensure!(!paths.is_empty(), "{} has no CSV files", folder.display());
        paths.sort();
        let read = |path: &Path| {
            let name = path.strip_prefix(folder)?.with_extension("").display().to_string();
            anyhow::Ok(Self::new(name, &read_buffers(path)?))
        };
        paths.iter().map(|path| read(path).with_context(|| path.display().to_string())).collect()
    }

    pub fn num_pairs(&self) -> usize {
        self.steps.len() / 2
    }

    fn new(name: String, buffers: &[Buffer]) -> Self {
        // At one instant, frees sort before allocations.
        let mut events = Vec::new();
        for (index, buffer) in buffers.iter().enumerate() {
            events.extend([(buffer.lower, true, index), (buffer.upper, false, index)]);
        }
        events.sort_unstable();

        let mut workload = Self { name, steps: Vec::new(), num_slots: 0, peak_live: 0 };
        let mut slots = vec![0; buffers.len()];
        let mut vacant = Vec::new();
        let mut live = 0;
        for (_, is_allocation, index) in events {
            let size = buffers[index].size;
            if is_allocation {
                slots[index] = vacant.pop().unwrap_or_else(|| {
                    workload.num_slots += 1;
                    workload.num_slots as u32 - 1
                });
                workload.steps.push(Step::Allocate { slot: slots[index], size });
                live += u64::from(size);
                workload.peak_live = workload.peak_live.max(live);
            } else {
                vacant.push(slots[index]);
                workload.steps.push(Step::Free { slot: slots[index] });
                live -= u64::from(size);
            }
        }
        workload
    }
}

fn read_buffers(path: &Path) -> Result<Vec<Buffer>> {
    let mut reader = csv::Reader::from_path(path)?;
    let header = ["id", "lower", "upper", "size"];
    ensure!(reader.headers()?.iter().eq(header), "the header is not {}", header.join(","));
    let mut buffers = Vec::new();
    for row in reader.deserialize() {
        let (id, lower, upper, size_bytes): (String, u64, u64, u64) = row?;
        ensure!(lower < upper, "the buffer `{id}` is never live");
        let size = size_bytes.div_ceil(UNIT_BYTES).max(1).try_into()?;
        buffers.push(Buffer { lower, upper, size });
    }
    ensure!(!buffers.is_empty(), "there are no buffers");
    Ok(buffers)
}
