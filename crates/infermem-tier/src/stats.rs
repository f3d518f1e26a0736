//! What each tier has done.

use serde::{Deserialize, Serialize};

use crate::Medium;

macro_rules! counts {
    ($($(#[doc = $doc:literal])+ $field:ident,)*) => {
        /// What one tier has done. With several ranks, each rank's part counts as a block, but parts
        /// with the same bytes count once for each worker.
        ///
        /// With the feature `metrics`, the recorder that is current when the manager is built gets
        /// each count as `infermem_tier_<field>_total`, and the gauges `infermem_tier_healthy` and
        /// `infermem_tier_used_bytes`. Their labels are `tier`, its medium, and `index`, its place.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[non_exhaustive]
        pub struct TierStats {
            /// Where it keeps its blocks.
            pub medium: Medium,
            /// False while it is left alone for reading or writing, having failed or got stuck.
            pub is_healthy: bool,
            /// The bytes that it takes, if it knows. That is summed over the workers.
            pub used_bytes: Option<u64>,
            $($(#[doc = $doc])+ pub $field: u64,)*
        }

        impl TierStats {
            /// The field of each count, and what it means.
            #[cfg(feature = "metrics")]
            pub(crate) const DESCRIPTIONS: &[(&str, &str)] =
                &[$((stringify!($field), concat!($($doc),+)),)*];

            pub(crate) fn new(medium: Medium) -> Self {
                Self { medium, is_healthy: true, used_bytes: None, $($field: 0,)* }
            }

            #[cfg(feature = "metrics")]
            pub(crate) fn counts(&self) -> impl Iterator<Item = u64> {
                [$(self.$field,)*].into_iter()
            }

            pub(crate) fn add(&mut self, other: &Self) {
                $(self.$field += other.$field;)*
                self.used_bytes = self.used_bytes.into_iter().chain(other.used_bytes).reduce(u64::saturating_add);
            }
        }
    };
}

counts! {
    /// Blocks that it was asked about because the device lacked them.
    wanted_blocks,
    /// Wanted blocks that it had.
    found_blocks,
    /// Blocks that came from it to the device.
    loaded_blocks,
    /// Bytes that came from it to the device.
    loaded_bytes,
    /// Blocks that it had when asked, but that were gone or damaged when read.
    unreadable_blocks,
    /// Blocks that it was given.
    saved_blocks,
    /// Bytes that it was given.
    saved_bytes,
    /// Blocks that it should have and was not given, or failed to take. For a store that includes
    /// the missed blocks.
    unsaved_blocks,
    /// Blocks that the device evicted before they could be copied to it.
    missed_blocks,
    /// Blocks that it dropped to make room, as far as it knows.
    evicted_blocks,
    /// Calls on it that failed.
    errors,
}
