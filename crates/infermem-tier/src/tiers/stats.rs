//! What each tier has done.

use crate::StoreKind;

macro_rules! counts {
    ($($(#[$doc:meta])* $field:ident: $variant:ident,)*) => {
        /// What one tier has done. With several shards, each shard's part counts as a block.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct TierStats {
            /// Where it keeps its blocks.
            pub kind: StoreKind,
            /// False while it is left alone for reading or writing, having failed or got stuck.
            pub is_healthy: bool,
            /// The bytes that it takes, if it knows.
            pub used_bytes: Option<u64>,
            $($(#[$doc])* pub $field: u64,)*
        }

        #[derive(Clone, Copy, Debug)]
        pub(super) enum Count {
            $($variant,)*
        }

        impl TierStats {
            pub(super) fn new(kind: StoreKind) -> Self {
                Self { kind, is_healthy: true, used_bytes: None, $($field: 0,)* }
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
    /// Those of them that it had.
    found_blocks: FoundBlocks,
    /// Blocks that came from it to the device.
    loaded_blocks: LoadedBlocks,
    /// Their bytes.
    loaded_bytes: LoadedBytes,
    /// Blocks that it had when asked, but that were gone or damaged when read.
    unreadable_blocks: UnreadableBlocks,
    /// Blocks that it was given.
    saved_blocks: SavedBlocks,
    /// Their bytes.
    saved_bytes: SavedBytes,
    /// Blocks that it failed to take.
    unsaved_blocks: UnsavedBlocks,
    /// Blocks that it dropped to make room, as far as it knows.
    evicted_blocks: EvictedBlocks,
    /// Calls on it that failed.
    errors: Errors,
}
