//! Inputs that would overflow the stack if the index recursed, or hang if it were quadratic.

use infermem_kv::{KvManager, Prompt};

/// Runs a prompt in chunks, and gives its hit.
fn run(kv: &mut KvManager, tokens: &[u32], chunk_len: usize) -> usize {
    let seq = kv.admit(Prompt::new(tokens)).unwrap();
    let hit = kv.num_committed(&seq).unwrap();
    for chunk in tokens[hit..].chunks(chunk_len) {
        kv.reserve(&seq, chunk.len()).unwrap();
        kv.commit(&seq, chunk).unwrap();
    }
    kv.release(seq).unwrap();
    hit
}

#[test]
fn a_million_token_prompt_is_cached_hit_and_evicted() {
    let mut kv = KvManager::new(1_000_000, 1).unwrap();
    let [first, second] = [0, 1].map(|start| (start..start + 1_000_000).collect::<Vec<u32>>());
    assert_eq!(run(&mut kv, &first, 7), 0);
    assert_eq!(run(&mut kv, &first, 7), 999_999);
    assert_eq!(run(&mut kv, &second, usize::MAX), 0);
    assert_eq!(kv.probe(Prompt::new(&first)), Ok(0));
}

#[test]
fn a_hundred_thousand_branches_share_one_prefix() {
    let mut kv = KvManager::new(100_002, 2).unwrap();
    let mut hits = |branches: std::ops::Range<u32>| -> usize {
        branches.map(|branch| run(&mut kv, &[0, 0, branch, 0, 0], 8)).sum()
    };
    assert_eq!(hits(0..100_000), 2 * 99_999);
    assert_eq!(hits(0..100_000), 4 * 100_000);
    assert_eq!(hits(100_000..200_000), 2 * 100_000);
}

#[test]
fn a_hundred_thousand_forks_write_and_leave_in_one_step() {
    let mut kv = KvManager::new(100_001, 2).unwrap();
    let parent = kv.admit(Prompt::new(&[0])).unwrap();
    kv.reserve(&parent, 1).unwrap();
    kv.commit(&parent, &[0]).unwrap();
    let forks: Vec<_> = (0..100_000).map(|_| kv.fork(&parent).unwrap()).collect();
    forks.iter().for_each(|fork| kv.reserve(fork, 1).unwrap());
    assert_eq!(kv.pending_copies().len(), 100_000);
    forks.into_iter().for_each(|fork| kv.release(fork).unwrap());
    assert_eq!((kv.pending_copies().len(), kv.block_counts().held), (0, 1));
}
