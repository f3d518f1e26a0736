//! Next turns that diverge from a prompt before its end.

use fastrand::Rng;
use rstest::rstest;

use super::harness::*;
use crate::{Group, KvManager, Prompt, blocks::HitChance};

/// Runs a prompt in a pool so busy that unlikely blocks never last, and tells what it hit.
fn run(kv: &mut KvManager, prompt: &[u32]) -> usize {
    let seq = kv.admit(Prompt::new(prompt)).unwrap();
    let hit = kv.num_committed(&seq).unwrap();
    while let done = kv.num_committed(&seq).unwrap()
        && done < prompt.len()
    {
        let end = kv.next_checkpoint(&seq).unwrap().unwrap_or(usize::MAX).min(prompt.len());
        kv.reserve(&seq, end - done).unwrap();
        _ = kv.take_copies();
        kv.commit(&seq, &prompt[done..end]).unwrap();
    }
    kv.release(seq).unwrap();
    while kv.index.blocks.idle.oldest(HitChance::Unlikely).is_some() {
        kv.evict_idle(1);
    }
    hit
}

#[rstest]
fn a_turn_that_drops_17_tokens_hits_as_full_attention_does(#[values(1, 4, 16)] block_size: usize) {
    let groups = [Group::Full, window(8)];
    let mut kv = KvManager::builder(1000, block_size).groups(groups).build().unwrap();
    run(&mut kv, &tokens(1, 200));
    let hit = run(&mut kv, &[tokens(1, 183), tokens(1000, 40)].concat());
    assert_eq!(hit, 183 / block_size * block_size);
}

/// Runs chats of two turns, and gives the worst loss against full attention in their second half.
fn worst_loss(kv: &mut KvManager, rng: &mut Rng, num_chats: usize, dropped: usize) -> usize {
    let losses = (0..num_chats).map(|_| {
        let mut prompt = vec![rng.u32(..); dropped + rng.usize(2000..6000)];
        run(kv, &prompt);
        let shared = prompt.len() - rng.usize(dropped * 3 / 4..=dropped);
        prompt[shared..].fill(rng.u32(..));
        prompt.extend([0; 100]);
        shared / 16 * 16 - run(kv, &prompt)
    });
    Vec::from_iter(losses).split_off(num_chats / 2).into_iter().max().unwrap()
}

#[rstest]
fn the_distance_is_learned(
    #[values(window(128), Group::Chunked { chunk_tokens: 512 }, Group::Recurrent { checkpoint_tokens: 1 << 20 })]
    group: Group,
    #[values(20, 150, 700, 3000)] dropped: usize,
) {
    let mut kv = KvManager::builder(20_000, 16).groups([Group::Full, group]).build().unwrap();
    let loss = worst_loss(&mut kv, &mut Rng::with_seed(1), 60, dropped);
    // A window is kept all the way to the prompt's end, but a state only at the two ends.
    assert!(loss <= if group.is_recurrent() { dropped / 2 + 32 } else { 0 }, "{loss}");
    assert!(kv.index.divergence_model.distance_tokens() as usize <= (dropped * 5 / 4).max(32));
}

#[test]
fn the_distance_follows_the_traffic_and_is_bounded() {
    let groups = [Group::Full, window(128)];
    let (mut kv, mut rng) =
        (KvManager::builder(20_000, 16).groups(groups).build().unwrap(), Rng::with_seed(1));
    worst_loss(&mut kv, &mut rng, 4, 40_000);
    assert_eq!(kv.index.divergence_model.distance_tokens(), 32);
    worst_loss(&mut kv, &mut rng, 20, 3000);
    assert_eq!(kv.index.divergence_model.distance_tokens(), 3072);
    worst_loss(&mut kv, &mut rng, 200, 100);
    assert!(kv.index.divergence_model.distance_tokens() <= 112);
}
