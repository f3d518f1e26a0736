//! The forms of log, told apart by their fields.

mod chat;
mod hashed;
mod prompts;

use std::fmt;

use anyhow::{Result, bail, ensure};
use serde::Serialize;

pub use self::chat::MEDIA_TOKENS;
use super::{
    MAX_TOKENS,
    json::{Json, Object},
    log::Log,
    prefix_tree::hash,
};

/// Text is not tokenised: this many of its bytes count as a token.
pub const BYTES_PER_TOKEN: usize = 4;

pub const KNOWN: &str = "The known forms are JSON, as lines or an array:
  Mooncake's, Bailian's and the vLLM plug-in's: input_length, output_length and hash_ids
  Dynamo's request trace: request.replay.input_sequence_hashes
  kv-cache-tester's conversations: block_size and requests
  token ids: prompt_ids, prompt_token_ids or input_tok_ids
  OpenAI's requests, plain or as a batch's body, and other text: messages, prompt or input
  ShareGPT: conversations";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Form {
    BuiltIn,
    Mooncake,
    Dynamo,
    KvCacheTester,
    TokenIds,
    Text,
    #[serde(rename = "sharegpt")]
    ShareGpt,
}

/// It follows "the trace is".
impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::BuiltIn => "a built-in workload",
            Self::Mooncake => "in Mooncake's form",
            Self::Dynamo => "in Dynamo's form",
            Self::KvCacheTester => "in kv-cache-tester's form",
            Self::TokenIds => "token ids",
            Self::Text => "text",
            Self::ShareGpt => "in ShareGPT's form",
        })
    }
}

/// Adds the requests of one of a log's objects.
pub fn read(record: &Object<'_>, log: &mut Log) -> Result<()> {
    if let Some(ids) = record.get("hash_ids")? {
        keep_to(Form::Mooncake, log)?;
        return hashed::mooncake(record, ids, log);
    }
    let event = record.child("event")?;
    let event = event.as_ref().unwrap_or(record);
    if hashed::is_dynamo(event)? {
        keep_to(Form::Dynamo, log)?;
        return hashed::dynamo(event, log);
    }
    if record.get("requests")?.is_some() && record.any(&["block_size", "hash_id_scope"])?.is_some()
    {
        keep_to(Form::KvCacheTester, log)?;
        return hashed::kv_cache_tester(record, log);
    }
    if let Some(turns) =
        record.any(&["conversations", "conversation"])?.filter(|turns| turns.is_list())
    {
        keep_to(Form::ShareGpt, log)?;
        return prompts::share_gpt(record, turns, log);
    }
    let body = record.child("body")?.or(record.child("request")?);
    for body in body.iter().chain([record]) {
        if let Some((form, prompt)) = prompts::find(body)? {
            keep_to(form, log)?;
            return prompts::read(record, body, form, prompt, log);
        }
    }
    match log.form {
        Some(Form::Mooncake) => bail!("missing field `hash_ids`"),
        Some(form) => {
            bail!("the log so far is {form}, and this object is of no known form. {KNOWN}")
        }
        None => bail!("the object's fields are of no known form. {KNOWN}"),
    }
}

/// A log has one form, since the prompts of two could never share. Only a server's own requests
/// may mix text and token ids.
fn keep_to(form: Form, log: &mut Log) -> Result<()> {
    let first = *log.form.get_or_insert(form);
    let is_request = |form| matches!(form, Form::TokenIds | Form::Text);
    ensure!(
        form == first || (is_request(form) && is_request(first)),
        "the log so far is {first}, and this object is {form}"
    );
    Ok(())
}

/// A list of token ids or hash ids, each of which `id_of` reads.
fn ids(list: Json<'_>, id_of: impl Fn(Json<'_>) -> Option<u64>) -> Result<Vec<u64>> {
    let (name, mut ids) = (list.name, Vec::new());
    list.for_each(|item| {
        let Some(id) = id_of(item) else { bail!("`{name}` must be whole numbers, not {item}") };
        ensure!(ids.len() < MAX_TOKENS, "`{name}` has more than {MAX_TOKENS} items");
        ids.push(id);
        Ok(())
    })?;
    Ok(ids)
}

fn whole_id(item: Json<'_>) -> Option<u64> {
    item.whole().map(|id| id.try_into().unwrap_or_else(|_| hash(id)))
}

/// A hash of a field that names something, such as a model. An empty name is none.
fn name_in(object: &Object<'_>, field: &'static str) -> Result<Option<u64>> {
    let name = object.get(field)?.map(Json::text).transpose()?;
    Ok(name.filter(|name| !name.is_empty()).map(hash))
}
