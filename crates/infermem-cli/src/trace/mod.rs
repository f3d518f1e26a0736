//! Request traces in Mooncake's format.

mod source;
mod summary;

use std::{collections::HashMap, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

pub use self::{
    source::{Source, TimeUnit},
    summary::Trace,
};
use crate::input;

/// Tokens that one of a trace's `hash_ids` stands for, unless its line has `tokens_per_id`.
pub const CHUNK_TOKENS: usize = 512;
/// The longest prompt or output.
const MAX_TOKENS: u64 = 1 << 24;
/// Generated tokens have this bit set, and prompt tokens do not.
const GENERATED: u32 = 1 << 31;

#[derive(Clone, Debug)]
pub struct Request {
    pub arrival: Duration,
    pub input_tokens: usize,
    pub output_tokens: usize,
    pub chunk_tokens: usize,
    /// One id for each `chunk_tokens` of the prompt, numbered from 0 across the trace.
    pub chunks: Vec<u32>,
}

impl Request {
    /// Its steps of decoding. The prefill yields the first token, and the last is never fed back.
    pub fn num_steps(&self, prompts_only: bool) -> usize {
        if prompts_only { 0 } else { self.output_tokens.saturating_sub(1) }
    }

    /// Replaces `tokens` with a prompt that agrees with another exactly as far as their chunks do.
    pub fn write_prompt(&self, tokens: &mut Vec<u32>) {
        tokens.clear();
        for &chunk in &self.chunks {
            let token = |offset: u32| (chunk ^ offset.wrapping_mul(0x9e37_79b1)) & !GENERATED;
            tokens.extend((0..self.chunk_tokens as u32).map(token));
        }
        tokens.truncate(self.input_tokens);
    }
}

/// The token that request number `index` generates, over and over. No other request has it.
pub fn generated_token(index: usize) -> u32 {
    GENERATED | index as u32
}

/// The prompt tokens that a cache holds if it never evicts, with each prompt's last id as full.
pub fn distinct_tokens(requests: &[Request]) -> usize {
    // A chunk is cached once for each prefix that it follows.
    let (mut prefixes, mut tokens) = (HashMap::new(), 0);
    for request in requests {
        let mut prefix = 0;
        for &chunk in &request.chunks {
            let next = prefixes.len() + 1;
            prefix = *prefixes.entry((prefix, chunk)).or_insert(next);
            tokens += if prefix == next { request.chunk_tokens } else { 0 };
        }
    }
    tokens
}

/// Reads a trace, and puts it in order of arrival.
pub fn read(path: &Path) -> Result<Vec<Request>> {
    let (mut requests, mut chunk_numbers) = (Vec::new(), HashMap::new());
    input::for_each_line(path, |line| {
        requests.push(parse(line, &mut chunk_numbers)?);
        Ok(())
    })?;
    ensure!(!requests.is_empty(), "{} has no requests", input::name_of(path));
    requests.sort_by_key(|request| request.arrival);
    Ok(requests)
}

/// The fields are checked by hand, so that an error can name the one at fault.
#[derive(Deserialize)]
struct Line {
    timestamp: Value,
    input_length: Value,
    output_length: Value,
    hash_ids: Value,
    tokens_per_id: Option<Value>,
}

fn parse(line: &str, chunk_numbers: &mut HashMap<i128, u32>) -> Result<Request> {
    ensure!(
        !line.trim_start().starts_with('['),
        "expected one JSON object a line, not a list; `jq -c '.[]'` converts one"
    );
    ensure!(
        line.trim_start().starts_with('{'),
        "expected one JSON object a line, not {:?}",
        input::brief(line, 40)
    );
    let line: Line = serde_json::from_str(line).map_err(|error| {
        // serde_json counts lines too, and would always say line 1.
        let message = error.to_string();
        let cause = message.rsplit_once(" at line ").map_or(&*message, |parts| parts.0);
        let rest = line.get(error.column().saturating_sub(1)..).filter(|_| error.is_syntax());
        let found = rest.map(|rest| format!(", at {:?}", input::brief(rest, 12)));
        anyhow!("{cause} (column {}){}", error.column(), found.unwrap_or_default())
    })?;

    let seconds = line.timestamp.as_f64().map(|millis| millis / 1e3);
    let arrival = seconds
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .with_context(|| {
            format!(
                "`timestamp` must be a number of milliseconds from 0 on, not {}",
                brief(&line.timestamp)
            )
        })?;
    let input_tokens = length("input_length", &line.input_length, 1)?;
    let output_tokens = length("output_length", &line.output_length, 0)?;

    let Value::Array(ids) = &line.hash_ids else {
        bail!("`hash_ids` must be a list, not {}", brief(&line.hash_ids));
    };
    let chunk_tokens = line
        .tokens_per_id
        .map_or(Ok(CHUNK_TOKENS), |tokens| length("tokens_per_id", &tokens, 1))?;
    let num_chunks = input_tokens.div_ceil(chunk_tokens);
    ensure!(
        ids.len() == num_chunks,
        "{input_tokens} tokens need {num_chunks} `hash_ids`, one for each {chunk_tokens}, but there are {}",
        ids.len()
    );
    let number_of = |id: &Value| {
        let id = whole(id)
            .with_context(|| format!("`hash_ids` must be whole numbers, not {}", brief(id)))?;
        let next = chunk_numbers.len() as u32;
        ensure!(next < GENERATED, "the trace has too many different `hash_ids`");
        Ok(*chunk_numbers.entry(id).or_insert(next))
    };
    let chunks = ids.iter().map(number_of).collect::<Result<_>>()?;
    Ok(Request { arrival, input_tokens, output_tokens, chunk_tokens, chunks })
}

fn length(name: &str, value: &Value, min: i128) -> Result<usize> {
    let length = whole(value).filter(|length| (min..=MAX_TOKENS.into()).contains(length));
    length.map(|length| length as usize).with_context(|| {
        format!("`{name}` must be a whole number from {min} to {MAX_TOKENS}, not {}", brief(value))
    })
}

/// An integer, even if it is written as a float, so long as the float is exact.
fn whole(value: &Value) -> Option<i128> {
    let number = value.as_number()?;
    let is_exact = |float: &f64| float.fract() == 0.0 && float.abs() < (1u64 << 53) as f64;
    number.as_i128().or_else(|| number.as_f64().filter(is_exact).map(|float| float as i128))
}

fn brief(value: &Value) -> String {
    input::brief(&value.to_string(), 40)
}
