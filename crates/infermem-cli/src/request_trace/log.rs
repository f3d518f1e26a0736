//! A log as it is being read: every form adds its requests here.

use std::{collections::HashSet, time::Duration};

use anyhow::{Result, bail, ensure};

use super::{
    MAX_TOKENS, PrefixTree, Shape, TimeUnit, Trace,
    forms::{BYTES_PER_TOKEN, Form, MEDIA_TOKENS},
    id_size::IdSizes,
    prefix_tree::hash,
    summary::Remarks,
    times::{self, Time, Timeline},
};
use crate::report::words::counted;

/// With both limits reached, reading takes about 2 GiB.
const MAX_REQUESTS: usize = 10_000_000;
const MAX_DISTINCT_IDS: usize = 120_000_000;

/// What a log says of a request, apart from its prompt.
#[derive(Clone, Copy, Debug, Default)]
pub struct Entry {
    pub time: Option<Time>,
    pub output: Output,
    /// A hash of the model's name.
    pub model: Option<u64>,
    /// A hash of whatever else keeps caches apart: a salt, or a conversation with ids of its own.
    pub scope: Option<u64>,
}

/// What is known of the number of tokens that a request generates.
#[derive(Clone, Copy, Debug, Default)]
pub enum Output {
    Tokens(usize),
    AtMost(usize),
    #[default]
    Unknown,
}

/// Counts of what the trace's notes mention.
#[derive(Debug, Default)]
pub struct Tally {
    /// Requests that are left out, since the log has nothing of their prompts.
    pub without_prompt: usize,
    /// Conversations that are timed from their own start.
    pub conversations: usize,
    /// Images, sounds and files.
    pub media: usize,
    with_text: usize,
    with_hashes: usize,
    with_output_limit: usize,
    without_output: usize,
    without_time: usize,
}

#[derive(Debug)]
struct Lengths {
    input_tokens: u32,
    output_tokens: u32,
    /// 0 if it is to be inferred.
    tokens_per_id: u32,
}

#[derive(Debug, Default)]
pub struct Log {
    pub form: Option<Form>,
    pub tally: Tally,
    /// Token ids and text get one id for this many tokens.
    block_size: usize,
    /// `--trace-block-size`.
    given_id_size: Option<usize>,
    /// Those that fit the requests that state none, if there are any.
    id_sizes: Option<IdSizes>,
    tree: PrefixTree,
    lengths: Vec<Lengths>,
    /// One for each request, or none at all.
    times: Vec<Time>,
    models: HashSet<u64>,
}

impl Log {
    pub fn new(block_size: usize, given_id_size: Option<usize>) -> Self {
        Self { block_size, given_id_size, ..Self::default() }
    }

    /// Adds a request whose prompt the log gives as hash ids, each of `stated_size` tokens.
    pub fn add_hashes(
        &mut self,
        entry: Entry,
        num_tokens: usize,
        ids: &[u64],
        stated_size: Option<usize>,
    ) -> Result<()> {
        if let Some((stated, given)) = stated_size.zip(self.given_id_size) {
            ensure!(
                stated == given,
                "the log says that an id stands for {stated} tokens, and --trace-block-size {given}"
            );
        }
        let size = stated_size.or(self.given_id_size);
        match size {
            _ if num_tokens == 0 => {}
            Some(size) => ensure!(
                (num_tokens / size..=num_tokens.div_ceil(size)).contains(&ids.len()),
                "{num_tokens} tokens need {} hash ids, one for each {size}, but there are {}",
                num_tokens.div_ceil(size),
                ids.len()
            ),
            None => self.id_sizes.get_or_insert_default().narrow(num_tokens, ids.len())?,
        }
        self.tally.with_hashes += 1;
        self.add(entry, num_tokens, ids, size.unwrap_or(0))
    }

    pub fn add_tokens(&mut self, entry: Entry, tokens: &[u64]) -> Result<()> {
        let ids = Vec::from_iter(tokens.chunks(self.block_size).map(hash));
        self.add(entry, tokens.len(), &ids, self.block_size)
    }

    pub fn add_text(&mut self, entry: Entry, text: &[u8]) -> Result<()> {
        let num_tokens = text.len().div_ceil(BYTES_PER_TOKEN);
        ensure!(num_tokens <= MAX_TOKENS, "the prompt has more than {MAX_TOKENS} tokens");
        let ids = Vec::from_iter(text.chunks(self.block_size * BYTES_PER_TOKEN).map(hash));
        self.tally.with_text += 1;
        self.add(entry, num_tokens, &ids, self.block_size)
    }

    fn add(&mut self, entry: Entry, num_tokens: usize, ids: &[u64], id_size: usize) -> Result<()> {
        if num_tokens == 0 {
            self.tally.without_prompt += 1;
            return Ok(());
        }
        ensure!(self.lengths.len() < MAX_REQUESTS, "the log has more than {MAX_REQUESTS} requests");
        self.add_time(entry.time)?;
        let output_tokens = match entry.output {
            Output::Tokens(tokens) => tokens,
            Output::AtMost(tokens) => {
                self.tally.with_output_limit += 1;
                tokens
            }
            Output::Unknown => {
                self.tally.without_output += 1;
                1
            }
        };
        ensure!(output_tokens <= MAX_TOKENS, "the output has more than {MAX_TOKENS} tokens");
        self.lengths.push(Lengths {
            input_tokens: num_tokens as u32,
            output_tokens: output_tokens as u32,
            tokens_per_id: id_size as u32,
        });
        self.models.extend(entry.model);
        self.tree.insert(hash((entry.model, entry.scope, id_size)), ids);
        ensure!(
            self.tree.num_ids() <= MAX_DISTINCT_IDS,
            "the log has more than {MAX_DISTINCT_IDS} different blocks; give a part of it"
        );
        Ok(())
    }

    /// A server's log may lack the time of a request that failed, which then takes its neighbour's.
    /// In a trace of hashes, a missing time is damage.
    fn add_time(&mut self, time: Option<Time>) -> Result<()> {
        let Some(known) = time.or(self.times.last().copied()) else { return Ok(()) };
        let num_missing = self.lengths.len() - self.times.len() + usize::from(time.is_none());
        if num_missing > 0 && self.tally.with_hashes > 0 {
            ensure!(time.is_none(), "this request has a time, and those before it have none");
            bail!("this request has no time, such as `timestamp`, and those before it do");
        }
        self.tally.without_time += num_missing;
        self.times.resize(self.lengths.len() + 1, known);
        Ok(())
    }

    pub fn finish(self, time_unit: Option<TimeUnit>, mut remarks: Remarks) -> Result<Trace> {
        let Some(form) = self.form.filter(|_| !self.lengths.is_empty()) else {
            ensure!(
                self.tally.without_prompt == 0,
                "no request has a prompt, its ids or its hashes"
            );
            bail!("the log has no requests");
        };
        let inferred_size = self.infer_id_size(&mut remarks)?;
        self.remark(form, &mut remarks);
        let Self { tree, lengths, times, .. } = self;
        let timeline = (!times.is_empty()).then(|| Timeline::new(&times, time_unit, &mut remarks));
        let requests =
            tree.into_requests(lengths.iter().enumerate().map(|(index, lengths)| Shape {
                arrival: match timeline {
                    Some(timeline) => timeline.arrival(times[index]),
                    None => Duration::from_secs(index as u64),
                },
                input_tokens: lengths.input_tokens as usize,
                output_tokens: lengths.output_tokens as usize,
                tokens_per_id: match lengths.tokens_per_id {
                    0 => inferred_size,
                    size => size as usize,
                },
            }));
        match timeline {
            Some(timeline) => {
                times::check_pace(&requests, timeline.doubtful_unit(times[0]), &mut remarks)
            }
            None => remarks
                .note("The log has no times, so its requests are spaced evenly, a second apart."),
        }
        Ok(Trace::new(form, requests, remarks))
    }

    /// The tokens for each id of the requests that state none, or 0 if all do.
    fn infer_id_size(&self, remarks: &mut Remarks) -> Result<usize> {
        let Some(sizes) = &self.id_sizes else { return Ok(0) };
        ensure!(self.tree.num_ids() > 0, "every request's `hash_ids` is empty");
        let shared_tokens = |size: usize| {
            let prompts = self.tree.num_shared().zip(&self.lengths);
            let unstated = prompts.filter(|(_, lengths)| lengths.tokens_per_id == 0);
            unstated.map(|(ids, lengths)| (ids * size).min(lengths.input_tokens as usize)).sum()
        };
        sizes.choose(shared_tokens, remarks)
    }

    /// Says what was assumed or left out.
    fn remark(&self, form: Form, remarks: &mut Remarks) {
        let (tally, requests) = (&self.tally, |count| counted(count, "request"));
        if tally.with_text > 0 {
            remarks.note(format!(
                "Token counts are an estimate, at {BYTES_PER_TOKEN} bytes of text a token."
            ));
        }
        if tally.media > 0 {
            remarks.note(format!("Each image, sound or file counts as {MEDIA_TOKENS} tokens."));
        }
        if tally.with_output_limit > 0 {
            remarks.note(format!(
                "For {} the output's length is its limit, such as max_tokens, which may be too long.",
                requests(tally.with_output_limit)
            ));
        }
        if tally.without_output > 0 {
            remarks.note(format!(
                "For {} the log has no output length, so only the prompt is run.",
                requests(tally.without_output)
            ));
        }
        if self.models.len() > 1 {
            let models = counted(self.models.len(), "model");
            remarks.note(format!("The log names {models}, which share the cache but no prefixes."));
        }
        if tally.conversations > 1 {
            remarks.note(format!(
                "Each of the {} is timed from its own start, so they all start together.",
                counted(tally.conversations, "conversation")
            ));
        }
        if form == Form::ShareGpt {
            remarks.warn(
                "Each turn directly follows the one before, so a small cache does better here than \
                 where conversations overlap.",
            );
        }
        if tally.without_time > 0 {
            remarks.warn(format!(
                "For {} the log has no time, so that of a neighbour is used.",
                requests(tally.without_time)
            ));
        }
        if tally.without_prompt > 0 {
            let left_out = requests(tally.without_prompt);
            remarks.warn(format!(
                "The replay leaves out {left_out} with an empty or unrecorded prompt."
            ));
        }
        if self.given_id_size.is_some() && tally.with_hashes == 0 {
            remarks.warn("The log has no hash ids, so --trace-block-size is not used.");
        }
    }
}
