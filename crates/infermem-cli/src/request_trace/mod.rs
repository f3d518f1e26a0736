//! Request traces, read from logs as people have them.
//!
//! A log is split into JSON objects (`records`), whose fields tell their form (`forms`). Every form
//! reduces a prompt to one id for each few tokens: the log's own hashes, or hashes of its token ids
//! or text. A `PrefixTree` finds how many ids each prompt shares with an earlier one, and a
//! [`Request`] keeps only that. Its tokens are made up when it is replayed, such that two prompts
//! agree exactly as far as their ids did.

mod forms;
mod id_size;
mod json;
mod log;
mod prefix_tree;
mod records;
mod request;
mod source;
mod summary;
mod times;

use std::path::Path;

use anyhow::Result;

pub(crate) use self::prefix_tree::{PrefixTree, Shape};
pub use self::{
    forms::Form,
    request::{Request, generated_token, shared_tokens},
    source::Source,
    summary::Trace,
    times::TimeUnit,
};

/// The longest prompt or output.
const MAX_TOKENS: usize = 1 << 24;

/// A log's requests in order of arrival, as the command reads them with no flags.
pub fn read(path: &Path) -> Result<Vec<Request>> {
    let source = Source { path: Some(path.to_owned()), ..Source::default() };
    Ok(source.read(16)?.requests)
}
