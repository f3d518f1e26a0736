//! What each tier has done.

use crate::Medium;

macro_rules! counts {
    ($(#[doc = $doc:literal] $field:ident: $variant:ident,)*) => {
        /// What one tier has done. With several shards, each shard's part counts as a block.
        ///
        /// With the feature `metrics`, the recorder that is current when the tiers are built gets
        /// each count as `infermem_tier_<field>_total`, and the gauges `infermem_tier_healthy` and
        /// `infermem_tier_used_bytes`. Their labels are `tier`, its medium, and `index`, its place.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct TierStats {
            /// Where it keeps its blocks.
            pub medium: Medium,
            /// False while it is left alone for reading or writing, having failed or got stuck.
            pub is_healthy: bool,
            /// The bytes that it takes, if it knows.
            pub used_bytes: Option<u64>,
            $(#[doc = $doc] pub $field: u64,)*
        }

        #[derive(Clone, Copy, Debug)]
        pub(super) enum Count {
            $($variant,)*
        }

        #[cfg(feature = "metrics")]
        impl Count {
            /// The field of each, in order, and what it means.
            pub(super) const DESCRIPTIONS: &[(&str, &str)] = &[$((stringify!($field), $doc),)*];
        }

        impl TierStats {
            pub(super) fn new(medium: Medium) -> Self {
                Self { medium, is_healthy: true, used_bytes: None, $($field: 0,)* }
            }

            pub(super) fn add(&mut self, what: Count, amount: u64) {
                match what {
                    $(Count::$variant => self.$field += amount,)*
                }
            }
        }
    };
}

counts! {
    /// Blocks that it was asked about because the device lacked them.
    wanted_blocks: WantedBlocks,
    /// Wanted blocks that it had.
    found_blocks: FoundBlocks,
    /// Blocks that came from it to the device.
    loaded_blocks: LoadedBlocks,
    /// Bytes that came from it to the device.
    loaded_bytes: LoadedBytes,
    /// Blocks that it had when asked, but that were gone or damaged when read.
    unreadable_blocks: UnreadableBlocks,
    /// Blocks that it was given.
    saved_blocks: SavedBlocks,
    /// Bytes that it was given.
    saved_bytes: SavedBytes,
    /// Blocks that it failed to take.
    unsaved_blocks: UnsavedBlocks,
    /// Blocks that it dropped to make room, as far as it knows.
    evicted_blocks: EvictedBlocks,
    /// Calls on it that failed.
    errors: Errors,
}
