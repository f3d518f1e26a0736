//! The forms that give a prompt as its length and a hash id for each block.

use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::{ids, name_in, whole_id};
use crate::request_trace::{
    TimeUnit,
    json::{Json, Object},
    log::{Entry, Log, Output},
    prefix_tree::hash,
    times::{Clock, Time},
};

/// Bailian's traces and the vLLM plug-in's have this form too. Its ids alone say what is shared.
pub fn mooncake(record: &Object<'_>, ids: Json<'_>, log: &mut Log) -> Result<()> {
    let is_bailian = record.get("chat_id")?.is_some() && record.get("parent_chat_id")?.is_some();
    let time = Time::find(record, if is_bailian { TimeUnit::S } else { TimeUnit::Ms })?;
    let num_tokens = record.require("input_length")?.length((!ids.is_empty_list()).into())?;
    let output = Output::Tokens(record.require("output_length")?.length(0)?);
    let size = record.get("tokens_per_id")?.map(|size| size.length(1)).transpose()?;
    log.add_hashes(Entry { time, output, ..Entry::default() }, num_tokens, &hash_ids(ids)?, size)
}

pub fn is_dynamo(event: &Object<'_>) -> Result<bool> {
    Ok(event.get("schema")?.is_some_and(|schema| schema.unquoted().starts_with("dynamo."))
        || event.child("request")?.unwrap_or_default().child("replay")?.is_some())
}

/// Only the event that ends a request counts. The others are of tools, or hold payloads.
pub fn dynamo(event: &Object<'_>, log: &mut Log) -> Result<()> {
    if event.get("event_type")?.is_some_and(|kind| kind.unquoted() != "request_end") {
        return Ok(());
    }
    let request = event.require("request")?.object()?;
    let Some(replay) = request.get("replay")?.map(Json::object).transpose()? else {
        log.tally.without_prompt += 1;
        return Ok(());
    };
    let time = request.get("request_received_ms")?.or(event.get("event_time_unix_ms")?);
    let entry = Entry {
        time: time.map(|time| Time::read(time, Clock::Stated(TimeUnit::Ms))).transpose()?,
        output: output(request.get("output_tokens")?)?,
        model: name_in(&request, "model")?,
        scope: None,
    };
    let num_tokens = replay.require("input_length")?.length(0)?;
    let size = replay.get("trace_block_size")?.map(|size| size.length(1)).transpose()?;
    log.add_hashes(entry, num_tokens, &hash_ids(replay.require("input_sequence_hashes")?)?, size)
}

/// One conversation. Its ids mean nothing in another, unless their scope is global.
pub fn kv_cache_tester(record: &Object<'_>, log: &mut Log) -> Result<()> {
    log.tally.conversations += 1;
    let scope = match record.get("hash_id_scope")? {
        Some(scope) if scope.unquoted().eq_ignore_ascii_case("global") => None,
        Some(scope) if !scope.unquoted().eq_ignore_ascii_case("local") => {
            bail!("`hash_id_scope` must be \"local\" or \"global\", not {scope}")
        }
        _ => Some(log.tally.conversations as u64),
    };
    let size = record.get("block_size")?.map(|size| size.length(1)).transpose()?;
    Conversation { log, scope, size }.read_agent(record.require("requests")?, Duration::ZERO)
}

struct Conversation<'a> {
    log: &'a mut Log,
    scope: Option<u64>,
    size: Option<usize>,
}

impl Conversation<'_> {
    /// Adds the requests of an agent that was started at `start`, and those of its sub-agents.
    fn read_agent(&mut self, requests: Json<'_>, start: Duration) -> Result<()> {
        let (mut number, mut origin) = (0, None);
        requests.for_each(|request| {
            number += 1;
            let mut read = || {
                let request = request.object()?;
                let time = request.get("t")?.map(|t| Time::read(t, Clock::Usual(TimeUnit::S)));
                let time = time.transpose()?.map(|time| {
                    // Some logs time a sub-agent from its own start, and some from the conversation's.
                    let is_own = time.count < start;
                    let origin = *origin.get_or_insert(if is_own { start } else { Duration::ZERO });
                    Time { count: time.count.saturating_add(origin), ..time }
                });
                match request.get("requests")? {
                    Some(nested) => self.read_agent(nested, time.map_or(start, |time| time.count)),
                    None => self.read_request(&request, time),
                }
            };
            read().with_context(|| format!("request {number}"))
        })
    }

    fn read_request(&mut self, request: &Object<'_>, time: Option<Time>) -> Result<()> {
        if request.get("type")?.is_some_and(|kind| kind.unquoted() == "subagent") {
            return Ok(());
        }
        let (output, model) = (output(request.get("out")?)?, name_in(request, "model")?);
        let entry = Entry { time, output, model, scope: self.scope };
        let num_tokens = request.require("in")?.length(0)?;
        self.log.add_hashes(entry, num_tokens, &hash_ids(request.require("hash_ids")?)?, self.size)
    }
}

fn output(length: Option<Json<'_>>) -> Result<Output> {
    length.map_or(Ok(Output::Unknown), |length| length.length(0).map(Output::Tokens))
}

/// A hash is a whole number of any length, or a string of hex digits.
fn hash_ids(list: Json<'_>) -> Result<Vec<u64>> {
    ids(list, |item| {
        let text = item.unquoted();
        let digits = text.strip_prefix("0x").unwrap_or(text);
        let is_digest = || {
            let is_digit =
                if item.is_string() { u8::is_ascii_hexdigit } else { u8::is_ascii_digit };
            !digits.is_empty() && digits.as_bytes().iter().all(is_digit)
        };
        text.parse().ok().or_else(|| if is_digest() { Some(hash(digits)) } else { whole_id(item) })
    })
}
