//! Size classes, and the bitmaps that say which of them have a free range.

/// Each power of two is cut into `1 << STEP_BITS` classes.
const STEP_BITS: u32 = 4;

/// One more than any class, and a power of two so that a mask can stand in for a bounds check.
pub(super) const NUM_CLASSES: usize = 64 << STEP_BITS;

const NUM_WORDS: usize = NUM_CLASSES / 64;

/// The class of a size. It never falls as the size rises, and only zero is in class 0.
#[inline]
pub(super) fn class_of(size: u64) -> usize {
    let shift = (size | 1 << STEP_BITS).ilog2() - STEP_BITS;
    ((u64::from(shift) << STEP_BITS) + (size >> shift)) as usize % NUM_CLASSES
}

/// A set of classes, as two levels of bitmap.
#[derive(Default)]
pub(super) struct ClassSet {
    /// A bit for each word that is not zero.
    summary: u64,
    words: [u64; NUM_WORDS],
}

impl ClassSet {
    #[inline]
    pub(super) fn insert(&mut self, class: usize) {
        let word = class / 64 % NUM_WORDS;
        self.words[word] |= 1 << (class % 64);
        self.summary |= 1 << word;
    }

    #[inline]
    pub(super) fn remove(&mut self, class: usize) {
        let word = class / 64 % NUM_WORDS;
        self.words[word] &= !(1 << (class % 64));
        self.summary &= !(u64::from(self.words[word] == 0) << word);
    }

    /// The lowest member that is `class` or above.
    #[inline]
    pub(super) fn first_from(&self, class: usize) -> Option<usize> {
        let word = class / 64 % NUM_WORDS;
        let here = self.words[word] >> (class % 64);
        if here != 0 {
            return Some(class + here.trailing_zeros() as usize);
        }
        let above = self.summary & (!1 << word);
        (above != 0).then(|| {
            let word = above.trailing_zeros() as usize % NUM_WORDS;
            word * 64 + self.words[word].trailing_zeros() as usize
        })
    }

    pub(super) fn iter_from(&self, class: usize) -> impl Iterator<Item = usize> + '_ {
        std::iter::successors(self.first_from(class), |class| self.first_from(class + 1))
    }

    pub(super) fn last(&self) -> Option<usize> {
        let word = self.summary.checked_ilog2()? as usize;
        Some(word * 64 + self.words[word].ilog2() as usize)
    }
}
