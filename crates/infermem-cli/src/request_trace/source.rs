//! The flags that say which trace to read, and how.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use infermem::kv;

use super::{
    MAX_TOKENS, TimeUnit, Trace,
    forms::{self, Form},
    log::Log,
    records,
    summary::Remarks,
};
use crate::{input, size::parse_count, workload};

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

impl Source {
    /// Reads the trace for a cache whose blocks have `block_size` tokens, or a multiple of that.
    pub fn read(&self, block_size: usize) -> Result<Trace> {
        let mut remarks = Remarks::default();
        let Some(path) = &self.path else {
            return Ok(Trace::new(Form::BuiltIn, workload::multi_turn(), remarks));
        };
        let is_valid = |size| (1..=MAX_TOKENS).contains(&size);
        ensure!(is_valid(block_size), "--block-size must be from 1 to {}", kv::MAX_BLOCK_SIZE);
        ensure!(
            self.trace_block_size.is_none_or(is_valid),
            "--trace-block-size must be from 1 to {MAX_TOKENS}"
        );

        let (files, num_others) = records::files(path)?;
        if files[0] != *path {
            let (num_read, num_entries) = (files.len(), files.len() + num_others);
            remarks.note(format!(
                "The folder's JSON files, {num_read} of the {num_entries} that it lists, are read as one log."
            ));
        }
        let mut log = Log::new(block_size, self.trace_block_size);
        for file in &files {
            records::for_each(file, |record| forms::read(record, &mut log))?;
        }
        log.finish(self.time_unit, remarks).with_context(|| input::name_of(path))
    }
}
