//! Short ways to drive a manager, auditing it after every call.

use std::ops::{Deref, DerefMut};

use super::audit::audit;
use crate::{BlockCopy, Group, KvManager, KvManagerBuilder, Prompt, Retention, Sequence};

/// Nine tokens, so that a warm hit is eight.
pub(super) const P: &[u32] = &[1, 2, 3, 4, 5, 6, 7, 8, 9];

pub(super) const RECURRENT: Group = Group::Recurrent { checkpoint_tokens: 16 };

pub(super) fn tokens(first: u32, len: u32) -> Vec<u32> {
    (first..first + len).collect()
}

pub(super) fn window(window_tokens: usize) -> Group {
    Group::Window { window_tokens }
}

/// A manager with blocks of four tokens.
pub(super) struct Pool(KvManager);

impl Deref for Pool {
    type Target = KvManager;

    fn deref(&self) -> &KvManager {
        audit(&self.0);
        &self.0
    }
}

impl DerefMut for Pool {
    fn deref_mut(&mut self) -> &mut KvManager {
        audit(&self.0);
        &mut self.0
    }
}

impl Pool {
    pub(super) fn new(num_blocks: usize) -> Self {
        Self::with(num_blocks, |builder| builder)
    }

    pub(super) fn with(
        num_blocks: usize,
        options: impl FnOnce(KvManagerBuilder) -> KvManagerBuilder,
    ) -> Self {
        Self(options(KvManager::builder(num_blocks, 4).policy(crate::Lru)).build().unwrap())
    }

    pub(super) fn with_groups<const N: usize>(num_blocks: usize, groups: [Group; N]) -> Self {
        Self::with(num_blocks, |builder| builder.groups(groups))
    }

    /// Runs one step, and gives the copies that came before it.
    pub(super) fn step(&mut self, sequence: &Sequence, tokens: &[u32]) -> Vec<BlockCopy> {
        self.reserve(sequence, tokens.len()).unwrap();
        let copies = self.take_copies().to_vec();
        self.commit(sequence, tokens).unwrap();
        copies
    }

    /// Computes the rest of a sequence's prompt, ending steps where checkpoints are wanted.
    pub(super) fn compute(&mut self, sequence: &Sequence, tokens: &[u32]) {
        while let done = self.num_committed(sequence).unwrap()
            && done < tokens.len()
        {
            let end = self.next_checkpoint(sequence).unwrap().unwrap_or(usize::MAX);
            self.step(sequence, &tokens[done..end.min(tokens.len())]);
        }
    }

    pub(super) fn prefill(&mut self, prompt: Prompt<'_>) -> Sequence {
        let sequence = self.admit(prompt).unwrap();
        self.compute(&sequence, prompt.tokens());
        sequence
    }

    pub(super) fn cache_with(&mut self, prompt: Prompt<'_>, retention: Retention) {
        let sequence = self.prefill(prompt);
        self.release_with(sequence, retention).unwrap();
    }

    pub(super) fn cache(&mut self, tokens: &[u32]) {
        self.cache_with(Prompt::new(tokens), Retention::new());
    }

    /// What admission finds, which a probe must agree with.
    pub(super) fn hit_with(&mut self, prompt: Prompt<'_>) -> usize {
        let (probed, sequence) = (self.probe(prompt).unwrap(), self.admit(prompt).unwrap());
        assert_eq!(self.num_committed(&sequence), Ok(probed));
        self.release(sequence).unwrap();
        probed
    }

    pub(super) fn hit(&mut self, tokens: &[u32]) -> usize {
        self.hit_with(Prompt::new(tokens))
    }

    pub(super) fn table(&self, sequence: &Sequence, group: usize) -> Vec<usize> {
        self.block_table(sequence, group).unwrap().iter().map(|block| block.index()).collect()
    }
}
