//! What released blocks are told apart by.

use crate::Released;

/// A trait of a sequence is cut into levels at these values.
const TURNS: [usize; 4] = [1, 2, 3, 5];
const NEW_TOKENS: [usize; 5] = [256, 1024, 4096, 16384, 32768];
const OUTPUT_TOKENS: [usize; 5] = [32, 64, 128, 256, 512];
/// Prefixes that several conversations share are cut by their number of uses.
const USES: [usize; 6] = [3, 4, 8, 16, 64, 256];

const LEVELS: [usize; 3] = [TURNS.len() + 1, NEW_TOKENS.len() + 1, OUTPUT_TOKENS.len() + 1];
const NUM_PRIVATE: usize = LEVELS[0] * LEVELS[1] * LEVELS[2];
pub(super) const NUM_CLASSES: usize = NUM_PRIVATE + 1 + USES.len() + 1;
pub(super) const NUM_FACTORS: usize = 5;

/// Conversations come first, then generated tokens, then shared prefixes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Class(pub(super) u8);

impl Class {
    pub(super) const OUTPUT: Self = Self(NUM_PRIVATE as u8);

    pub(super) fn all() -> impl Iterator<Item = Self> {
        (0..NUM_CLASSES as u8).map(Self)
    }

    pub(super) fn of_prompt(blocks: &Released, turn: u8) -> Self {
        let level = |cuts: &[usize], value: usize| cuts.partition_point(|&cut| cut <= value);
        if blocks.num_uses > u32::from(turn) + 1 && turn < u8::MAX {
            return Self(Self::OUTPUT.0 + 1 + level(&USES, blocks.num_uses as usize) as u8);
        }
        let turns = level(&TURNS, turn.into());
        let new = level(&NEW_TOKENS, blocks.prompt_tokens.saturating_sub(blocks.known_tokens));
        let output = level(&OUTPUT_TOKENS, blocks.output_tokens);
        Self(((turns * LEVELS[1] + new) * LEVELS[2] + output) as u8)
    }

    pub(super) fn index(self) -> usize {
        self.0.into()
    }

    pub(super) fn is_conversation(self) -> bool {
        self.0 < Self::OUTPUT.0
    }

    pub(super) fn is_shared(self) -> bool {
        self.0 > Self::OUTPUT.0
    }

    /// The class's level of each factor of the model, from the coarsest to the class itself.
    /// Classes learn from each other through the levels that they have in common.
    pub(super) fn levels(self) -> [Option<usize>; NUM_FACTORS] {
        let index = self.index();
        if index >= NUM_PRIVATE {
            return [Some(1 + usize::from(self.is_shared())), None, None, None, Some(index)];
        }
        let (rest, output) = (index / LEVELS[2], index % LEVELS[2]);
        [0, rest / LEVELS[1], rest % LEVELS[1], output, index].map(Some)
    }
}
