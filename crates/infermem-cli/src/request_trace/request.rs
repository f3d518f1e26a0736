//! A request as it is replayed.

use std::{fmt, iter, ops::Range, sync::Arc, time::Duration};

/// Generated tokens have this bit set, and prompt tokens do not.
const GENERATED: u32 = 1 << 31;

#[derive(Clone)]
pub struct Request {
    pub arrival: Duration,
    pub input_tokens: usize,
    pub output_tokens: usize,
    /// Which of `prompts` is this request's.
    pub(super) prompt: u32,
    /// Those of the whole trace, in the order of the log.
    pub(super) prompts: Arc<Vec<Prompt>>,
}

/// A prompt is the first `shared_tokens` of its parent, and then tokens of its own.
#[derive(Clone, Copy, Debug)]
pub(super) struct Prompt {
    /// An earlier prompt, or past all of them if it shares nothing.
    pub parent: u32,
    pub shared_tokens: u32,
}

impl Request {
    /// Its steps of decoding. The prefill yields the first token, and the last is never fed back.
    pub fn num_steps(&self, prompts_only: bool) -> usize {
        if prompts_only { 0 } else { self.output_tokens.saturating_sub(1) }
    }

    /// Replaces `tokens` with a prompt that agrees with another exactly as far as the log says.
    pub fn write_prompt(&self, tokens: &mut Vec<u32>) {
        tokens.resize(self.input_tokens, 0);
        for (owner, Range { start, end }) in self.pieces() {
            for (token, position) in tokens[start..end].iter_mut().zip(start as u32..) {
                *token = (owner ^ position.wrapping_mul(0x9e37_79b1)) & !GENERATED;
            }
        }
    }

    /// The prompt's positions from its end back, in ranges, each with the prompt that owns them.
    fn pieces(&self) -> impl Iterator<Item = (u32, Range<usize>)> {
        let (mut owner, mut end) = (self.prompt, self.input_tokens);
        let pieces = iter::from_fn(move || {
            let Prompt { parent, shared_tokens } = *self.prompts.get(owner as usize)?;
            let piece = (owner, end.min(shared_tokens as usize)..end);
            (owner, end) = (parent, piece.1.start);
            Some(piece)
        });
        pieces.filter(|(_, positions)| !positions.is_empty())
    }
}

/// Leaves out the other requests' prompts.
impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("arrival", &self.arrival)
            .field("input_tokens", &self.input_tokens)
            .field("output_tokens", &self.output_tokens)
            .finish_non_exhaustive()
    }
}

/// The token that request number `index` generates, over and over. No other request has it.
pub fn generated_token(index: usize) -> u32 {
    GENERATED | index as u32
}

/// For each of a trace's requests, the longest prefix that it shares with one before it, in tokens.
pub fn shared_tokens(requests: &[Request]) -> Vec<usize> {
    // The log may be in another order. This is where the use of each prompt's own tokens has got to.
    let mut reached = vec![0; requests.first().map_or(0, |request| request.prompts.len())];
    let shared = |request: &Request| {
        for (owner, positions) in request.pieces() {
            let before = reached[owner as usize];
            reached[owner as usize] = before.max(positions.end);
            if before > positions.start {
                return before.min(positions.end);
            }
        }
        0
    };
    requests.iter().map(shared).collect()
}
