//! What must agree before one cache can use another's bytes.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use crate::{Namespace, TierConfig};

/// The namespace of the config's fingerprint and layout. Without a fingerprint, no other cache has
/// it.
pub(super) fn namespace(config: &TierConfig) -> Namespace {
    let Some(fingerprint) = &config.fingerprint else { return unique_namespace() };
    let layout = config.describe(&*config.layout);
    let fields = layout.iter().flat_map(|(name, value)| [name.as_bytes(), value.as_bytes()]);
    Namespace::new([&b"fingerprint"[..], fingerprint].into_iter().chain(fields))
}

/// A namespace that no other cache has, here or anywhere.
fn unique_namespace() -> Namespace {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let moment = (SystemTime::now(), std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
    // The hasher's keys are 128 bits from the operating system.
    let words = [0, 1, 2, 3].map(|word| RandomState::new().hash_one((moment, word)).to_le_bytes());
    Namespace::new([&b"unique"[..], words.as_flattened()])
}
