//! What the GPU benchmarks share: their flags, their sampling and the line that states a result.
//!
//! ```no_run
//! use infermem_cudasim::{Bench, Comparison};
//!
//! # let (ours, bare) = (|| 1.0, || 1.0);
//! Bench::main(|bench| {
//!     let [ours, bare] = bench.medians(9, || Ok::<_, String>([ours(), bare()]))?;
//!     bench.report(Comparison::times("copy", ours, "the driver", bare).with_target(0.8));
//!     Ok::<_, String>(())
//! });
//! ```

#![expect(clippy::print_stdout, clippy::print_stderr, reason = "the body of a command")]

use std::fmt;
use std::process::ExitCode;

use clap::Parser;

use crate::Gpu;
use crate::gpu::BoxError;

const SMOKE_TEST: &str = "SMOKE TEST, not a GPU's timing";

/// One run of a GPU benchmark.
#[derive(Debug, Parser)]
#[command(args_override_self = true)]
pub struct Bench {
    /// The device to use.
    #[arg(long = "device", value_name = "N", default_value_t = 0)]
    pub ordinal: usize,
    /// Do the least work that runs all the code.
    #[arg(long = "smoke-test")]
    pub is_smoke_test: bool,
    /// Whether the device is the simulator's, which only a smoke test accepts.
    #[arg(skip)]
    pub is_simulated: bool,
}

impl Bench {
    /// Reads the flags, prints the device's name and calls `run`.
    pub fn main<E: Into<BoxError>>(run: impl FnOnce(&Self) -> Result<(), E>) -> ExitCode {
        let Err(error) = Self::start().and_then(|bench| run(&bench).map_err(Into::into)) else {
            return ExitCode::SUCCESS;
        };
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    }

    fn start() -> Result<Self, BoxError> {
        let Self { ordinal, is_smoke_test, .. } = Self::parse();
        let gpu = Gpu::open(ordinal)?;
        println!("device {ordinal}: {gpu}");
        if gpu.is_simulated() && !is_smoke_test {
            return Err("this is a simulator, whose timings mean nothing: pass --smoke-test".into());
        }
        Ok(Self { ordinal, is_smoke_test, is_simulated: gpu.is_simulated() })
    }

    /// Each contestant's median over `num_turns`, after one turn that warms up. A turn measures
    /// them all, so that drift falls on each alike. A smoke test takes one.
    pub fn medians<const N: usize, E>(
        &self,
        num_turns: usize,
        mut turn: impl FnMut() -> Result<[f64; N], E>,
    ) -> Result<[f64; N], E> {
        let num_turns = if self.is_smoke_test { 1 } else { num_turns };
        turn()?;
        let mut turns = (0..num_turns).map(|_| turn()).collect::<Result<Vec<_>, E>>()?;
        Ok(std::array::from_fn(|contestant| {
            turns.sort_by(|a, b| a[contestant].total_cmp(&b[contestant]));
            turns[num_turns / 2][contestant]
        }))
    }

    /// Prints a result, and labels it in a smoke test.
    pub fn report(&self, comparison: Comparison) {
        println!("{comparison}{}", if self.is_smoke_test { SMOKE_TEST } else { "" });
    }
}

/// Our figure beside a peer's. It is shown as one line, which people and [`parse`](Self::parse) read:
///
/// ```text
/// result | NAME | OURS UNIT | PEER'S NAME | PEER'S UNIT | RATIO× | target LEAST | NOTE
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Comparison {
    /// What was measured.
    pub name: String,
    unit: String,
    ours: f64,
    peer_name: String,
    peer: f64,
    /// Above 1, ours is the better.
    pub ratio: f64,
    /// The least ratio that the project aims for.
    pub target: Option<f64>,
}

impl Comparison {
    /// Two rates in `unit`, such as GB/s.
    pub fn rates(name: &str, unit: &str, ours: f64, peer_name: &str, peer: f64) -> Self {
        let (name, unit, peer_name) = (name.to_owned(), unit.to_owned(), peer_name.to_owned());
        Self { name, unit, ours, peer_name, peer, ratio: ours / peer, target: None }
    }

    /// Two times, each given in seconds.
    pub fn times(name: &str, ours: f64, peer_name: &str, peer: f64) -> Self {
        Self { ratio: peer / ours, ..Self::rates(name, "µs", ours * 1e6, peer_name, peer * 1e6) }
    }

    /// Sets the least ratio that the project aims for.
    pub fn with_target(self, least_ratio: f64) -> Self {
        Self { target: Some(least_ratio), ..self }
    }

    /// Reads a line of a benchmark's output, if it is a result.
    pub fn parse(line: &str) -> Option<Self> {
        let cells = Vec::from_iter(line.split('|').map(str::trim));
        let ["result", name, ours, peer_name, peer, ratio, target, _] = cells[..] else {
            return None;
        };
        let ((ours, unit), (peer, _)) = (ours.split_once(' ')?, peer.split_once(' ')?);
        Some(Self {
            ratio: ratio.strip_suffix('×')?.parse().ok()?,
            target: target.strip_prefix("target ").map(str::parse).transpose().ok()?,
            ..Self::rates(name, unit, ours.parse().ok()?, peer_name, peer.parse().ok()?)
        })
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, unit, ours, peer_name, peer, ratio, target } = self;
        let target = target.map(|least| format!("target {least}")).unwrap_or_default();
        // Rounded down, so that a near miss never reads as the target.
        let ratio = (ratio * 1e3).floor() / 1e3;
        write!(f, "result | {name:<56} | {ours:>10.3} {unit:<4} | {peer_name:<16} | ")?;
        write!(f, "{peer:>10.3} {unit:<4} | {ratio:>7.3}× | {target:<10} | ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_result_is_read_back_from_its_line() {
        let rate = Comparison::rates("tier/load, 4 KiB", "GB/s", 30.0, "one copy", 40.0);
        for result in [Comparison::times("a", 0.5, "b", 2.0), rate.with_target(0.8)] {
            assert_eq!(Comparison::parse(&format!("{result}{SMOKE_TEST}")), Some(result));
        }
        assert_eq!(Comparison::parse("device 0: result | 1"), None);
    }

    #[test]
    fn a_near_miss_is_not_rounded_up_to_the_target() {
        let line = Comparison::rates("a", "GB/s", 0.7999, "b", 1.0).to_string();
        assert!(Comparison::parse(&line).unwrap().ratio < 0.8, "{line}");
    }

    #[test]
    fn the_flags_keep_their_names() {
        let bench = Bench::try_parse_from(["bench", "--device", "2", "--smoke-test"]).unwrap();
        assert_eq!((bench.ordinal, bench.is_smoke_test), (2, true));
        let bench = Bench::try_parse_from(["bench"]).unwrap();
        assert_eq!((bench.ordinal, bench.is_smoke_test), (0, false));
    }

    #[test]
    fn medians_leave_out_the_warm_up() {
        let bench = Bench { ordinal: 0, is_smoke_test: false, is_simulated: false };
        let mut turns = [[99.0, 0.0], [3.0, 4.0], [1.0, 6.0], [2.0, 5.0]].into_iter();
        assert_eq!(bench.medians(3, || turns.next().ok_or(())), Ok([2.0, 5.0]));
    }
}
