//! A hybrid model's layer groups: as `--groups` gives them, and what a sequence holds of them.

use anyhow::{Context, Result, bail, ensure};
use infermem::kv::{Group, MAX_GROUPS};

#[derive(Clone, Debug)]
pub(super) struct Groups(pub(super) Vec<Group>);

impl Groups {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let mut groups = Vec::new();
        for item in text.split(',') {
            let number = |text: &str| {
                text.parse::<usize>()
                    .with_context(|| format!("`{text}` in `{item}` is not a number"))
            };
            let (count, kind) = item.split_once('x').unwrap_or(("1", item));
            let group = match kind.split_once(':') {
                None if kind == "full" => Group::Full,
                Some(("window", tokens)) => Group::Window { window_tokens: number(tokens)? },
                Some(("chunked", tokens)) => Group::Chunked { chunk_tokens: number(tokens)? },
                Some(("recurrent", tokens)) => {
                    Group::Recurrent { checkpoint_tokens: number(tokens)? }
                }
                _ => {
                    bail!("`{kind}` is not full, window:TOKENS, chunked:TOKENS or recurrent:TOKENS")
                }
            };
            let count = number(count)?;
            ensure!(count <= MAX_GROUPS - groups.len(), "there may be at most {MAX_GROUPS} groups");
            groups.extend(std::iter::repeat_n(group, count));
        }
        Ok(Self(groups))
    }
}

pub(super) fn is_any_recurrent(groups: &[Group]) -> bool {
    groups.iter().any(|group| matches!(group, Group::Recurrent { .. }))
}

/// How many tokens a group reads at most, if it gives back the blocks of the rest.
pub(super) fn window_tokens(group: Group) -> Option<usize> {
    match group {
        Group::Window { window_tokens } => Some(window_tokens),
        Group::SinkWindow { window_tokens, sink_tokens } => Some(window_tokens + sink_tokens),
        Group::Chunked { chunk_tokens } => Some(chunk_tokens),
        _ => None,
    }
}

/// The most blocks that a sequence of `num_tokens` holds at once, if its prompt runs `step_tokens`
/// at a time. Those are whole blocks.
pub(super) fn most_blocks(
    groups: &[Group],
    block_size: usize,
    step_tokens: usize,
    num_tokens: usize,
) -> usize {
    let of_group = |&group: &Group| match group {
        // Its state, and the checkpoint that it starts from.
        Group::Recurrent { .. } => 2,
        // A trace has no input for an encoder.
        Group::Cross => 0,
        _ => {
            let reach = window_tokens(group).map(|tokens| step_tokens.saturating_add(tokens - 1));
            num_tokens.min(reach.unwrap_or(usize::MAX)).div_ceil(block_size)
        }
    };
    groups.iter().map(of_group).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_are_counted_and_bad_ones_named() {
        let window = Group::Window { window_tokens: 8 };
        assert_eq!(Groups::parse("full,2xwindow:8").unwrap().0, [Group::Full, window, window]);
        for (text, cause) in
            [("window", "`window` is not"), ("ax1", "`1` is not"), ("65xfull", "at most 64")]
        {
            assert!(Groups::parse(text).unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}
