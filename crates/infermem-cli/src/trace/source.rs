//! The flags that say which trace to read, and how.

use std::path::PathBuf;

use anyhow::Result;

use super::Trace;
use crate::{size::parse_count, workload};

#[derive(Clone, Debug, Default, clap::Args)]
pub struct Source {
    /// A log of requests: a file, plain or gzip, a folder of them, or - for standard input
    /// [default: a built-in multi-turn workload]
    #[arg(value_name = "TRACE")]
    pub path: Option<PathBuf>,
    /// Tokens that one of the trace's hash ids stands for [default: what its lengths imply]
    #[arg(long, value_parser = parse_count::<usize>, value_name = "TOKENS", requires = "path")]
    pub trace_block_size: Option<usize>,
    /// The unit of the trace's times [default: the usual one for its form]
    #[arg(long, value_enum, value_name = "UNIT", requires = "path")]
    pub time_unit: Option<TimeUnit>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum TimeUnit {
    S,
    Ms,
    Us,
    Ns,
}

impl Source {
    /// Reads the trace for a cache whose blocks have `block_size` tokens, or a multiple of that.
    pub fn read(&self, _block_size: usize) -> Result<Trace> {
        Ok(match &self.path {
            Some(path) => Trace::new("mooncake", super::read(path)?),
            None => Trace::new("built-in", workload::multi_turn()),
        })
    }
}
