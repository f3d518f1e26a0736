//! Measures batch-1 decode against the machine's memory bandwidth.

use std::fmt;
use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use infermem::wire::Decoder;
use pulp::Arch;
use rayon::prelude::*;
use serde::Serialize;

use crate::engine::Engine;
use crate::operators::KERNEL_TIME;
use crate::protocol::Reply;

/// Requests to decode. Reads of memory come between them, so both see the same machine.
const ROUNDS: usize = 5;
const READS_PER_ROUND: usize = 4;
const PROMPT_TOKENS: u32 = 32;

#[derive(Debug, Serialize)]
pub struct Profile {
    threads: usize,
    decode_steps: usize,
    weight_bytes: usize,
    /// The median decode step.
    step_ms: f64,
    decode_bytes_per_s: f64,
    /// The fastest read of a buffer as large as the weights.
    memory_bytes_per_s: f64,
    bandwidth_fraction: f64,
    /// The part of all decode steps that was spent outside kernel bodies. That bounds infermem's
    /// part from above, since it includes the scheduler and the stopwatch.
    infermem_share: f64,
}

/// Call it from one of rayon's threads, which is where the core runs.
pub fn profile(engine: &mut Engine, max_tokens: usize) -> Result<Profile> {
    let weight_bytes = engine.weights.step_bytes();
    let buffer = engine.stream.device().alloc_typed::<u64>(weight_bytes / 8, "bandwidth probe")?;
    // Pages that were never written would all map to one page of zeros.
    engine.stream.memset(&buffer, 1)?;

    let (mut steps, mut in_kernels, mut best_read) = (Vec::new(), Duration::ZERO, Duration::MAX);
    for round in 0..ROUNDS {
        for _ in 0..READS_PER_ROUND {
            best_read = best_read.min(buffer.map(time_read)?);
        }
        engine.submit(round, (0..PROMPT_TOKENS).collect(), max_tokens)?;
        let mut is_prefilled = false;
        while !engine.is_idle() {
            KERNEL_TIME.lap();
            let start = Instant::now();
            let reply = engine.step()?;
            if is_prefilled {
                steps.push(start.elapsed());
                in_kernels += KERNEL_TIME.lap();
            } else if let Reply::Step(step) = Decoder::new().decode(&reply)? {
                is_prefilled = !step.progress.is_empty();
            }
        }
    }
    ensure!(!steps.is_empty(), "no request got past its first token; raise --max-tokens");
    steps.sort();
    let step = steps[steps.len() / 2].as_secs_f64();
    Ok(Profile {
        threads: rayon::current_num_threads(),
        decode_steps: steps.len(),
        weight_bytes,
        step_ms: step * 1e3,
        decode_bytes_per_s: weight_bytes as f64 / step,
        memory_bytes_per_s: weight_bytes as f64 / best_read.as_secs_f64(),
        bandwidth_fraction: best_read.as_secs_f64() / step,
        infermem_share: 1.0 - in_kernels.div_duration_f64(steps.iter().sum()),
    })
}

/// Reads `words` on every thread, in four streams each, which is faster than one.
fn time_read(words: &[u64]) -> Duration {
    let start = Instant::now();
    words.par_chunks(1 << 19).for_each(|chunk| {
        let [a, b, c, d] = [0, 1, 2, 3].map(|stream| &chunk[stream * (chunk.len() / 4)..]);
        black_box(Arch::new().dispatch(
            #[inline(always)]
            || a.iter().zip(b).zip(c).zip(d).fold(0, |sum, (((a, b), c), d)| sum ^ a ^ b ^ c ^ d),
        ));
    });
    start.elapsed()
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { threads, decode_steps, step_ms, .. } = self;
        let (decode, memory) = (self.decode_bytes_per_s / 1e9, self.memory_bytes_per_s / 1e9);
        let (fraction, share) = (100.0 * self.bandwidth_fraction, 100.0 * self.infermem_share);
        writeln!(
            f,
            "Batch-1 decode: {step_ms:.2} ms a step ({decode_steps} steps, {threads} threads)."
        )?;
        writeln!(
            f,
            "Weights are read at {decode:.1} GB/s, {fraction:.0}% of memory's {memory:.1} GB/s."
        )?;
        writeln!(f, "At most {share:.2}% of a step is spent in infermem.")
    }
}
