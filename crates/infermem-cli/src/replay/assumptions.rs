//! What an answer rests on, in the same words for the terminal, the page and the JSON.

use std::{
    fmt,
    io::{self, IsTerminal},
};

use anyhow::Result;
use infermem::kv::Group;
use serde_json::{Value, json};

use super::Setup;
use crate::{
    model::{Config, Model},
    output,
    report::words::{counted, grouped},
    request_trace::Trace,
    size::Bytes,
};

pub struct Assumptions<'a> {
    setup: &'a Setup,
    pub trace: &'a Trace,
    /// Plain text. Some of it may come from a config, and none comes from a log.
    pub sentences: Vec<String>,
}

impl<'a> Assumptions<'a> {
    pub fn new(setup: &'a Setup, trace: &'a Trace) -> Self {
        let mut sentences = Vec::new();
        match &setup.model {
            Some(model) => describe_model(model, trace, &mut sentences),
            None => sentences.push(format!(
                "No model is given, so blocks have {} and serve {}. For a model's own layers and \
                 sizes in GiB, add --model-config config.json.",
                counted(setup.block_size, "token"),
                describe_groups(&setup.groups),
            )),
        }
        let schedule = setup.schedule;
        sentences.push(format!(
            "The cache starts empty, and requests run in order of arrival, {} at a time \
             (--concurrency){}.",
            grouped(schedule.concurrency as u64),
            if schedule.prompts_only { ", with no decoding" } else { "" },
        ));
        if schedule.step_tokens < usize::MAX {
            sentences.push(format!(
                "A prompt runs {} at a time (--prefill-tokens), and windows give back the blocks \
                 that they have passed.",
                counted(schedule.step_tokens, "token")
            ));
        }
        Self { setup, trace, sentences }
    }

    fn config(&self) -> Option<&Config> {
        self.setup.model.as_ref()?.config.as_ref()
    }

    /// Adds them to the object `fields`, with the settings that they describe.
    pub fn join(&self, mut fields: Value) -> Value {
        let model = self.setup.model.as_ref();
        let caveats = self.config().map_or(&[][..], |config| &config.caveats);
        let own = [
            ("trace", json!(self.trace)),
            ("assumptions", json!(self.sentences)),
            ("block_size", json!(self.setup.block_size)),
            ("kv_dtype", json!(self.config().map(|config| config.kv_dtype.name()))),
            ("tensor_parallel", json!(model.map(|model| model.num_gpus))),
            ("bytes_per_token", json!(model.map(|model| model.bytes_per_token))),
            ("bytes_per_block", json!(model.map(|model| model.bytes_per_block))),
            ("model_caveats", json!(model.map(|_| caveats))),
        ];
        own.into_iter().for_each(|(name, value)| fields[name] = value);
        fields
    }

    /// For a person whose JSON goes to a program. A terminal on standard error gets all of them, and
    /// anything else only the config's caveats.
    pub fn print_beside_json(&self) -> Result<()> {
        if io::stderr().is_terminal() {
            return output::print(io::stderr(), self);
        }
        let mut caveats = self.config().into_iter().flat_map(|config| &config.caveats);
        caveats.try_for_each(|caveat| output::print(io::stderr(), sentence(caveat)))
    }
}

impl fmt::Display for Assumptions<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Assumed:")?;
        self.sentences.iter().try_for_each(|sentence| write!(f, "\n  - {sentence}"))?;
        write!(f, "\n\n{}", self.trace)
    }
}

fn describe_model(model: &Model, trace: &Trace, sentences: &mut Vec<String>) {
    let (token_bytes, block_bytes) = (Bytes(model.bytes_per_token), Bytes(model.bytes_per_block));
    let block =
        format!("A block has {} and takes {block_bytes}.", counted(model.block_size, "token"));
    let Some(config) = &model.config else {
        return sentences.push(format!(
            "A token takes {token_bytes}, and every layer keeps every token. {block}"
        ));
    };
    sentences.push(format!(
        "The model has {}, with a cache in {} (--kv-dtype), on {} (--tensor-parallel).",
        counted(config.num_layers, "layer"),
        config.kv_dtype,
        counted(model.num_gpus, "GPU"),
    ));
    if model.num_gpus > 1 {
        let (num_gpus, num_distinct) = (model.num_gpus, model.num_distinct_gpus);
        let repeats = (num_distinct < num_gpus).then(|| {
            let share = num_gpus / num_distinct;
            format!(", and keeps one copy for each {share} GPUs that hold the same bytes")
        });
        sentences.push(format!(
            "Bytes on the device are for each GPU. Host memory is the total for all of them{}.",
            repeats.unwrap_or_default()
        ));
    }
    sentences.push(format!("The pool serves {}. {block}", describe_groups(&model.groups)));
    sentences.push(if model.groups.iter().all(|group| group.keeps_every_block()) {
        format!("A token takes {token_bytes}.")
    } else if model.groups.iter().any(|group| group.keeps_every_block()) {
        format!(
            "A size in tokens counts {token_bytes} for each, which the layers of full attention \
             take. The other layers draw on the same memory."
        )
    } else {
        format!("No layer keeps every token, so a size in tokens counts {token_bytes} for each.")
    });
    if model.groups.contains(&Group::Cross) {
        sentences.push(
            "A trace has no images or audio, so cross attention is left out, and needs memory \
             besides."
                .to_owned(),
        );
    }
    if let Some(longest) = config.max_context_tokens {
        let num_longer = trace.requests.iter().filter(|it| it.input_tokens > longest).count();
        sentences.extend((num_longer > 0).then(|| {
            format!(
                "The config's longest sequence is {}, and {} beyond that ran all the same.",
                counted(longest, "token"),
                counted(num_longer, "prompt"),
            )
        }));
    }
    sentences.extend(config.caveats.iter().map(|caveat| sentence(caveat)));
    if !config.defaults.is_empty() {
        let defaults =
            Vec::from_iter(config.defaults.iter().map(|(key, n)| format!("{key} = {n}")));
        sentences.push(format!("The config leaves these to its family: {}.", defaults.join(", ")));
    }
}

/// Such as "1 layer group of full attention and 5 with a window of 1,024 tokens".
fn describe_groups(groups: &[Group]) -> String {
    let describe = |(index, same): (usize, &[Group])| {
        let count =
            if index == 0 { counted(same.len(), "layer group") } else { same.len().to_string() };
        let kind = match same[0] {
            Group::Window { window_tokens: n } => {
                format!("with a window of {}", counted(n, "token"))
            }
            Group::Chunked { chunk_tokens: n } => format!("with chunks of {}", counted(n, "token")),
            Group::Recurrent { checkpoint_tokens: n } => {
                format!("of recurrent state with a checkpoint every {}", counted(n, "token"))
            }
            Group::Cross => "of cross attention".to_owned(),
            Group::Full => "of full attention".to_owned(),
            other => format!("of {other:?}"),
        };
        format!("{count} {kind}")
    };
    Vec::from_iter(groups.chunk_by(|a, b| a == b).enumerate().map(describe)).join(", and ")
}

/// A clause with a capital and a full stop.
fn sentence(clause: &str) -> String {
    let mut sentence = format!("{clause}.");
    sentence.get_mut(..1).into_iter().for_each(str::make_ascii_uppercase);
    sentence
}
