//! What is logged. This is a program of its own, since a subscriber serves the whole process.

use std::{fs, sync::Arc, time::Duration};

use anyhow::Result;
use infermem::{
    DType, Device, KvCache, KvLayout, Metadata, Prompt, device::StreamMode,
    pool::caching::CachingAllocator, tier::DiskStore,
};

const SALT: &str = "hunter2";

#[test]
fn decisions_are_logged_without_tokens_or_salts() -> Result<()> {
    let (file, folder) = (tempfile::NamedTempFile::new()?, tempfile::tempdir()?);
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).without_time();
    subscriber.with_ansi(false).with_writer(Arc::new(file.reopen()?)).init();

    let (device, layout) = (Device::host(), KvLayout::new(1, 1, 8, DType::F32));
    let builder = KvCache::builder(&device, layout).num_blocks(4).fingerprint(b"model");
    let mut cache = builder.tier(DiskStore::open(folder.path(), 1 << 20)?).build()?;
    let mut ids = Vec::new();
    // The second prompt repeats the first, and the third evicts it.
    for token in [987_654_321, 987_654_321, 987_654_322] {
        let tokens = [token; 40];
        let sequence = cache.admit(Prompt::new(&tokens).salt(SALT.as_bytes()))?;
        ids.push(format!("sequence={:?}", sequence.id()));
        while cache.poll_load(&sequence)?.is_pending() {
            cache.wait(Duration::from_millis(10));
            cache.advance(Duration::ZERO);
        }
        let new = &tokens[cache.num_committed(&sequence)?..];
        cache.reserve(&sequence, new.len())?;
        cache.prepare([&sequence], &mut Metadata::new())?;
        cache.commit(&sequence, new)?;
        drop(sequence);
        cache.advance(Duration::ZERO);
        cache.flush(Duration::from_secs(60))?;
    }
    let allocator = CachingAllocator::builder(&device).build()?;
    allocator.alloc(&device.stream(StreamMode::Inline)?, 1000, "activation")?;

    let log = fs::read_to_string(file.path())?;
    for words in [
        "admit{prompt_tokens=40}",
        &format!("looked up a prompt {} hit_tokens=32", ids[1]),
        &format!("counted a prompt {} total=40 hit=0 cold=40", ids[0]),
        &format!(
            "counted a prompt {} total=40 hit=32 cold=0 evicted=0 outside_window=0 unaligned=8",
            ids[1]
        ),
        "released a sequence whose handle was dropped",
        "evicted blocks device=1 host=0",
        "planned a transfer",
        "allocated memory",
        "grow{",
        "a caching allocator grew",
    ] {
        assert!(log.contains(words), "nothing says {words:?} in:\n{log}");
    }
    for secret in ["98765432", SALT, format!("{:?}", SALT.as_bytes()).trim_matches(['[', ']'])] {
        assert!(!log.contains(secret), "{secret:?} is in:\n{log}");
    }
    Ok(())
}
