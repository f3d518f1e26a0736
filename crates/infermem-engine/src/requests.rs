//! What to answer: `--prompt`, the lines of `--requests`, or the demonstration.

use std::fs::File;
use std::io::{BufRead, Read};
use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use tokenizers::Tokenizer;

use crate::args::Args;
use crate::config::field;

/// All the requests arrive together, so they are all in memory, and so are their samples.
const MAX_FILE_BYTES: usize = 64 << 20;
const MAX_SAMPLES: usize = 1 << 20;
/// The tokenizer takes hundreds of bytes for each byte of a prompt.
const MAX_LINE_BYTES: usize = 4 << 20;

const SYSTEM_PROMPT: &str = include_str!("system_prompt.txt");
const QUESTIONS: [&str; 4] = [
    "How long does the crossing take?",
    "How much is a return ticket for an adult?",
    "Where does the ferry leave from?",
    "How long is lost property kept?",
];

/// One request, as the user gave it.
#[derive(Debug)]
pub struct Input {
    /// Where it came from, for headings and errors.
    pub origin: String,
    pub prompt: Prompt,
    pub max_tokens: usize,
}

#[derive(Debug)]
pub enum Prompt {
    Text(String),
    Ids(Vec<u32>),
    /// A question to ask under the demonstration's system prompt.
    Question(&'static str),
}

/// The requests on the command line, then those in its file; with neither, the demonstration.
pub fn gather(args: &Args) -> Result<Vec<Input>> {
    let input = |origin, prompt| Input { origin, prompt, max_tokens: args.max_tokens };
    let mut inputs: Vec<_> = (args.prompt.iter())
        .map(|text| input(format!("--prompt {text:?}"), Prompt::Text(text.clone())))
        .collect();
    match &args.requests {
        Some(path) => inputs.extend(read_file(path, args)?),
        None if inputs.is_empty() => {
            inputs.extend(QUESTIONS.map(|text| input(text.to_owned(), Prompt::Question(text))));
        }
        None => {}
    }
    Ok(inputs)
}

fn read_file(path: &Path, args: &Args) -> Result<Vec<Input>> {
    let (name, mut text) = (path.display(), Vec::new());
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut text))
        .with_context(|| format!("cannot read {name}"))?;
    ensure!(text.len() <= MAX_FILE_BYTES, "{name} is longer than {} MiB", MAX_FILE_BYTES >> 20);
    let mut inputs = Vec::new();
    for (number, line) in (1u64..).zip(text.lines()) {
        let origin = format!("{name}, line {number}");
        let line = line.with_context(|| format!("{origin}: cannot read it as UTF-8 text"))?;
        ensure!(
            line.len() <= MAX_LINE_BYTES,
            "{origin}: it is longer than {} MiB",
            MAX_LINE_BYTES >> 20
        );
        let line = line.trim_start_matches('\u{feff}');
        if !line.trim().is_empty() {
            let (prompt, max_tokens) = parse_line(line, args.max_tokens).context(origin.clone())?;
            ensure!(
                (inputs.len() + 1) * args.sampling.n <= MAX_SAMPLES,
                "{origin}: the requests times --n are more than {MAX_SAMPLES} samples"
            );
            inputs.push(Input { origin, prompt, max_tokens });
        }
    }
    ensure!(!inputs.is_empty(), "{name} has no requests");
    Ok(inputs)
}

fn parse_line(line: &str, max_tokens: usize) -> Result<(Prompt, usize)> {
    let json: Value = serde_json::from_str(line).map_err(|error| {
        let cause = error.to_string().replace("at line 1 column", "at column");
        anyhow!("expected one JSON object a line: {cause}")
    })?;
    let prompt = match (&json["prompt_ids"], &json["prompt"]) {
        (Value::Null, Value::Null) => bail!("expected an object with \"prompt\" or \"prompt_ids\""),
        (Value::Null, _) => Prompt::Text(field(&json, "prompt", None)?),
        _ => Prompt::Ids(field(&json, "prompt_ids", None)?),
    };
    Ok((prompt, field(&json, "max_tokens", NonZeroUsize::new(max_tokens))?.get()))
}

impl Prompt {
    pub fn token_ids(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let text = match self {
            Self::Ids(ids) => return Ok(ids.clone()),
            Self::Text(text) => text,
            Self::Question(question) => &chat(tokenizer, question),
        };
        let encoding =
            tokenizer.encode_fast(text.as_str(), false).map_err(anyhow::Error::from_boxed)?;
        Ok(encoding.get_ids().to_vec())
    }
}

/// A question in ChatML or Llama 3's format, if the tokenizer has the markers, or else plainly.
fn chat(tokenizer: &Tokenizer, question: &str) -> String {
    let system = SYSTEM_PROMPT.trim_end();
    let turns = |open, body, close| {
        let turn = |role, text| format!("{open}{role}{body}{text}{close}");
        format!("{}{}{open}assistant{body}", turn("system", system), turn("user", question))
    };
    if tokenizer.token_to_id("<|im_start|>").is_some() {
        turns("<|im_start|>", "\n", "<|im_end|>\n")
    } else if tokenizer.token_to_id("<|start_header_id|>").is_some() {
        let turns = turns("<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>");
        format!("<|begin_of_text|>{turns}")
    } else {
        format!("{system}\n\nQuestion: {question}\nAnswer:")
    }
}
