//! The forms that have the prompts themselves, as token ids or as text.

use anyhow::{Result, bail, ensure};

use super::{BYTES_PER_TOKEN, Form, chat::Chat, ids, name_in, whole_id};
use crate::request_trace::{
    TimeUnit,
    json::{Json, Object},
    log::{Entry, Log, Output},
    times::Time,
};

const PROMPT_IDS: [&str; 5] =
    ["prompt_ids", "prompt_token_ids", "input_tok_ids", "input_ids", "input_token_ids"];
const PROMPT_TEXTS: [&str; 3] = ["messages", "prompt", "input"];
const OUTPUT_LENGTHS: [&str; 5] =
    ["output_length", "output_len", "output_toks", "output_tokens", "completion_tokens"];
const OUTPUTS: [&str; 6] =
    ["output_ids", "output_token_ids", "output_tok_ids", "output", "completion", "response"];
const OUTPUT_LIMITS: [&str; 4] =
    ["max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens"];
/// Each turn's prompt repeats all before it, so the work grows with their square.
const MAX_TURNS: usize = 10_000;

/// A request's prompt, if it has one. Ids win over text.
pub fn find<'a>(body: &Object<'a>) -> Result<Option<(Form, Json<'a>)>> {
    if let Some(ids) = body.any(&PROMPT_IDS)? {
        return Ok(Some((Form::TokenIds, ids)));
    }
    // In other data, `input` is a length, or only the part of a prompt that follows an instruction.
    let has_instruction = body.get("instruction")?.is_some();
    let prompt = body.any(&PROMPT_TEXTS)?.filter(|prompt| {
        prompt.name != "input" || ((prompt.is_string() || prompt.is_list()) && !has_instruction)
    });
    Ok(prompt.map(|prompt| {
        (if prompt.is_list_of_numbers() { Form::TokenIds } else { Form::Text }, prompt)
    }))
}

/// Adds a request. `body` is `record` itself, or the request within it.
pub fn read(
    record: &Object<'_>,
    body: &Object<'_>,
    form: Form,
    prompt: Json<'_>,
    log: &mut Log,
) -> Result<()> {
    // LMCache's logs have their text in `input`, and count microseconds.
    let is_openai = body.any(&["instructions", "max_output_tokens", "encoding_format"])?.is_some();
    let is_lmcache = prompt.name == "input" && prompt.is_string() && !is_openai;
    let entry = entry(record, body, if is_lmcache { TimeUnit::Us } else { TimeUnit::Ms })?;
    if form == Form::TokenIds || prompt.is_empty_list() {
        return log.add_tokens(entry, &ids(prompt, whole_id)?);
    }
    let mut chat = Chat::new(body)?;
    let has_messages = prompt.name == "messages" || prompt.is_list_of_objects();
    // With tools or a system prompt, a plain text is the user's one turn.
    if has_messages || (prompt.is_string() && !chat.is_empty()) {
        match has_messages {
            true => prompt.for_each(|message| chat.push_message(message.object()?))?,
            false => chat.push_turn(b"user", Some(prompt))?,
        }
        log.tally.media += chat.num_media;
        return chat.with_prompt(|text| log.add_text(entry, text));
    }
    let mut add = |prompt: Json<'_>| match prompt {
        _ if prompt.is_string() => log.add_text(entry, &prompt.text()?),
        _ if prompt.is_list() => log.add_tokens(entry, &ids(prompt, whole_id)?),
        _ => bail!("`{}` must be text or token ids, not {prompt}", prompt.name),
    };
    // A completion request may carry several prompts.
    if prompt.is_list() { prompt.for_each(add) } else { add(prompt) }
}

/// Adds a request for each of the assistant's turns, and for a last question that has no answer.
pub fn share_gpt(record: &Object<'_>, turns: Json<'_>, log: &mut Log) -> Result<()> {
    let entry = Entry { output: Output::Unknown, ..entry(record, record, TimeUnit::Ms)? };
    let (mut chat, mut is_asked, mut num_turns) = (Chat::new(record)?, false, 0);
    turns.for_each(|turn| {
        num_turns += 1;
        ensure!(num_turns <= MAX_TURNS, "the conversation has more than {MAX_TURNS} turns");
        let turn = turn.object()?;
        let Some(speaker) = turn.any(&["from", "role"])? else { bail!("a turn has no `from`") };
        let content = turn.any(&["value", "content", "text"])?;
        let role = match &*speaker.unquoted().to_lowercase() {
            "gpt" | "chatgpt" | "assistant" | "bard" | "bing" | "model" | "function_call" => {
                "assistant"
            }
            "system" => "system",
            _ => "user",
        };
        if role == "assistant" && is_asked {
            let output = Output::Tokens(content.map_or(Ok(0), estimate)?);
            chat.with_prompt(|text| log.add_text(Entry { output, ..entry }, text))?;
        }
        is_asked = role == "user" || (role == "system" && is_asked);
        chat.push_turn(role.as_bytes(), content)
    })?;
    log.tally.media += chat.num_media;
    if is_asked { chat.with_prompt(|text| log.add_text(entry, text)) } else { Ok(()) }
}

fn entry(record: &Object<'_>, body: &Object<'_>, usual: TimeUnit) -> Result<Entry> {
    let response = record.child("response")?.unwrap_or_default();
    let response = response.child("body")?.unwrap_or(response);
    let mut times = [record, body, &response].into_iter().map(|object| Time::find(object, usual));
    Ok(Entry {
        time: times.find_map(Result::transpose).transpose()?,
        output: output(record, body, &response)?,
        model: name_in(body, "model")?.or(name_in(record, "model")?),
        scope: name_in(body, "cache_salt")?.or(name_in(record, "cache_salt")?),
    })
}

/// The output's length if it was recorded, or else that of the output itself, or else its limit.
fn output(record: &Object<'_>, body: &Object<'_>, response: &Object<'_>) -> Result<Output> {
    let usage = record.child("usage")?.or(response.child("usage")?).unwrap_or_default();
    for object in [&usage, record, body] {
        if let Some(length) = object.any(&OUTPUT_LENGTHS)? {
            return Ok(Output::Tokens(if length.is_list() {
                estimate(length)?
            } else {
                length.length(0)?
            }));
        }
    }
    if let Some(output) =
        record.any(&OUTPUTS)?.filter(|output| output.is_string() || output.is_list())
    {
        return estimate(output).map(Output::Tokens);
    }
    let sampling = body.child("sampling_params")?.unwrap_or_default();
    match body.any(&OUTPUT_LIMITS)?.or(sampling.any(&OUTPUT_LIMITS)?) {
        // Some servers take -1 for no limit.
        Some(limit) if limit.whole() != Some(-1) => limit.length(0).map(Output::AtMost),
        _ => Ok(Output::Unknown),
    }
}

/// The tokens in an output, whether it is text, a list of ids or a list of parts.
fn estimate(output: Json<'_>) -> Result<usize> {
    let of_text = |text: Json<'_>| Ok(text.text()?.len().div_ceil(BYTES_PER_TOKEN));
    if !output.is_list() {
        return of_text(output);
    }
    let mut num_tokens = 0;
    output.for_each(|item| {
        num_tokens += if item.whole().is_some() { 1 } else { of_text(item)? };
        Ok(())
    })?;
    Ok(num_tokens)
}
