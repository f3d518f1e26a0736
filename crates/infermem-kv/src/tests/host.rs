//! Host memory as a second place for the index's blocks.

use std::time::Duration;

use rstest::rstest;

use super::harness::{Pool, RECURRENT, tokens, window};
use crate::{Event, Group, Medium, Prompt, Retention, Sequence, transfer::Load};

const SECOND: Duration = Duration::from_secs(1);

/// A prompt of `num_blocks` whole blocks and one more token, unlike that of any other `number`.
fn prompt(number: u32, num_blocks: u32) -> Vec<u32> {
    tokens(number * 10_000, num_blocks * 4 + 1)
}

impl Pool {
    fn with_host(num_blocks: usize, host_blocks: usize) -> Self {
        Self::with(num_blocks, |builder| builder.host_blocks(host_blocks).events(true))
    }

    fn offload_all(&mut self) {
        while let Some(offload) = self.begin_full_offload(usize::MAX) {
            self.finish_offload(offload, |_| true).unwrap();
        }
    }

    /// Copies what host memory can hold, and empties the device.
    fn move_to_host(&mut self) {
        self.offload_all();
        self.evict_idle(usize::MAX);
    }

    /// Admits a prompt, and begins to load what host memory has of it.
    fn admit_loading(&mut self, tokens: &[u32]) -> (Sequence, Option<Load>) {
        let sequence = self.admit(Prompt::new(tokens)).unwrap();
        let wanted = self.expect_load(&sequence, Prompt::new(tokens)).unwrap();
        while self.would_lose_blocks(&sequence).unwrap()
            && let Some(offload) = self.begin_offload_for(&sequence, usize::MAX).unwrap()
        {
            self.finish_offload(offload, |_| true).unwrap();
        }
        let load = wanted.map(|wanted| self.begin_load(&wanted, |_| false).unwrap());
        (sequence, load)
    }

    /// Runs a request as an engine with host memory would, and gives its hit in blocks.
    fn serve_with(&mut self, tokens: &[u32], retention: Retention) -> usize {
        let (sequence, load) = self.admit_loading(tokens);
        load.into_iter().for_each(|load| self.finish_load(load, |_| Some(0)).unwrap());
        let hit = self.stop_loading(&sequence).unwrap();
        self.compute(&sequence, tokens);
        self.release_with(sequence, retention).unwrap();
        if let Some(offload) = self.begin_offload(usize::MAX) {
            self.finish_offload(offload, |_| true).unwrap();
        }
        hit / 4
    }

    fn serve(&mut self, tokens: &[u32]) -> usize {
        self.serve_with(tokens, Retention::new())
    }

    /// The blocks of a prompt that the device and host memory have between them. It loads nothing.
    fn cached(&mut self, tokens: &[u32]) -> usize {
        let keys = Prompt::new(tokens).keys(&self.index.shape).unwrap();
        let found = self.index.lookup(tokens, &keys, usize::MAX);
        let tree = &self.index.tree;
        let has = |&position: &u32| {
            let id = tree.ancestor_reaching(found.node, position + 1);
            let at = (position - tree[id].start) as usize;
            !tree.blocks(id, 0)[at].is_null() || !tree.host_blocks(id, 0)[at].is_null()
        };
        (0..found.matched).take_while(has).count()
    }

    /// How many more blocks the new events put in host memory than they take out of it.
    fn announced(&mut self) -> isize {
        let change = |sum, event| match event {
            Event::Offloaded { medium: Medium::Host, blocks } => sum + blocks.len() as isize,
            Event::Dropped { medium: Medium::Host, tags } => sum - tags.len() as isize,
            Event::Cleared => 0,
            _ => sum,
        };
        self.drain_events().fold(0, change)
    }
}

#[test]
fn the_two_capacities_add_up() {
    let mut pool = Pool::with_host(100, 100);
    for expected in [0, 4, 4] {
        // 180 blocks, in the order that is worst for LRU.
        (1..=45).for_each(|number| assert_eq!(pool.serve(&prompt(number, 4)), expected));
    }
    assert_eq!((pool.host_stats().evicted_blocks, pool.host_stats().missed_blocks), (0, 0));
}

#[rstest]
#[case::window(&[Group::Full, window(8)])]
#[case::recurrent(&[Group::Full, RECURRENT])]
#[case::no_full_attention(&[window(8)])]
fn a_hybrid_prompt_comes_back_whole(#[case] groups: &[Group]) {
    let mut pool = Pool::with(64, |builder| builder.groups(groups.to_vec()).host_blocks(64));
    pool.serve(&prompt(1, 20));
    pool.move_to_host();
    assert_eq!(pool.hit(&prompt(1, 20)), 0);
    assert_eq!(pool.serve(&prompt(1, 20)), 20);
}

#[test]
fn a_prompt_expires_in_host_memory() {
    let mut pool = Pool::with_host(8, 8);
    pool.serve_with(&prompt(1, 4), Retention::new().time_to_live(10 * SECOND));
    pool.move_to_host();
    pool.advance(9 * SECOND);
    assert_eq!(pool.cached(&prompt(1, 4)), 4);
    pool.advance(10 * SECOND);
    assert_eq!((pool.cached(&prompt(1, 4)), pool.host_stats().used_blocks), (0, 0));
    assert_eq!(pool.announced(), 0);
}

#[test]
fn a_hit_in_host_memory_keeps_the_time_to_live() {
    let (mut pool, retention) = (Pool::with_host(8, 8), Retention::new().time_to_live(10 * SECOND));
    pool.serve_with(&prompt(1, 4), retention);
    pool.move_to_host();
    assert_eq!(pool.serve_with(&prompt(1, 4), retention), 4);
    pool.advance(1000 * SECOND);
    assert_eq!(pool.cached(&prompt(1, 4)), 0);
}

#[test]
fn a_hit_in_host_memory_keeps_a_low_priority() {
    let (mut pool, low) = (Pool::with_host(10, 16), Retention::new().priority(-1));
    pool.serve_with(&prompt(1, 4), low);
    pool.move_to_host();
    pool.cache(&prompt(2, 4));
    let (sequence, load) = pool.admit_loading(&prompt(1, 4));
    pool.finish_load(load.unwrap(), |_| Some(0)).unwrap();
    pool.stop_loading(&sequence).unwrap();
    pool.step(&sequence, &prompt(1, 4)[16..]);
    pool.release_with(sequence, low).unwrap();
    pool.evict_idle(4);
    assert_eq!([1, 2].map(|number| pool.hit(&prompt(number, 4))), [0, 16]);
}

#[rstest]
#[case::high_priority(Retention::new().priority(1), Retention::new())]
#[case::among_last_uses(Retention::new(), Retention::new().will_not_return())]
fn a_flood_does_not_displace_what_is_worth_more(#[case] kept: Retention, #[case] flood: Retention) {
    let mut pool = Pool::with_host(16, 16);
    (1..=5).for_each(|number| _ = pool.serve_with(&prompt(number, 4), kept));
    (6..60).for_each(|number| _ = pool.serve_with(&prompt(number, 4), flood));
    assert_eq!([1, 2, 3, 4, 5].map(|number| pool.cached(&prompt(number, 4))), [4; 5]);
}

#[test]
fn what_a_smaller_pool_gives_up_is_in_host_memory() {
    let mut pool = Pool::with_host(32, 32);
    (1..=6).for_each(|number| pool.cache(&prompt(number, 4)));
    pool.offload_all();
    pool.resize(8).unwrap();
    (1..=6).for_each(|number| assert_eq!(pool.cached(&prompt(number, 4)), 4));
    assert_eq!(pool.serve(&prompt(6, 4)), 4);
}

#[test]
fn a_full_offload_keeps_the_start_of_a_prompt_that_does_not_fit() {
    let mut pool = Pool::with_host(80, 32);
    pool.cache(&prompt(1, 64));
    pool.move_to_host();
    assert_eq!((pool.host_stats().used_blocks, pool.cached(&prompt(1, 64))), (32, 32));
}

#[test]
fn a_full_offload_keeps_the_prompts_that_are_worth_most() {
    let mut pool = Pool::with_host(32, 8);
    pool.cache_with(Prompt::new(&prompt(1, 4)), Retention::new().priority(1));
    (2..=6).for_each(|number| pool.cache(&prompt(number, 4)));
    pool.move_to_host();
    let cached = [1, 2, 3, 4, 5, 6].map(|number| pool.cached(&prompt(number, 4)));
    assert_eq!(cached, [4, 0, 0, 0, 0, 4]);
}

#[test]
fn each_set_of_weights_finds_only_its_own_blocks() {
    let mut pool = Pool::with_host(8, 16);
    pool.serve(&prompt(1, 4));
    pool.switch_weights(1).unwrap();
    assert_eq!(pool.serve(&prompt(1, 2)), 0);
    pool.switch_weights(0).unwrap();
    assert_eq!(pool.serve(&prompt(1, 4)), 4);
    pool.switch_weights(1).unwrap();
    assert_eq!(pool.serve(&prompt(1, 4)), 2);
    pool.reset().unwrap();
    assert_eq!(pool.host_stats().used_blocks, 0);
}

#[test]
fn routers_hear_again_of_a_copy_that_outlived_a_switch_of_weights() {
    let mut pool = Pool::with_host(8, 16);
    pool.serve(&prompt(1, 4));
    pool.switch_weights(1).unwrap();
    pool.switch_weights(0).unwrap();
    assert_eq!(pool.serve(&prompt(1, 4)), 4);
    pool.move_to_host();
    assert_eq!((pool.cached(&prompt(1, 4)), pool.announced()), (4, 4));
}

#[test]
fn a_bad_block_takes_what_follows_it_out_of_host_memory() {
    let mut pool = Pool::with_host(16, 16);
    pool.serve(&prompt(1, 8));
    let sequence = pool.admit(Prompt::new(&prompt(1, 4))).unwrap();
    pool.move_to_host();
    let block = pool.block_table(&sequence, 0).unwrap()[2];
    pool.invalidate(&[block]);
    pool.release(sequence).unwrap();
    assert_eq!((pool.cached(&prompt(1, 8)), pool.host_stats().used_blocks), (2, 2));
    assert_eq!(pool.announced(), 2);
}

#[test]
fn routers_hear_at_once_that_the_copy_of_a_held_block_is_invalid() {
    let mut pool = Pool::with_host(16, 16);
    pool.serve(&prompt(1, 4));
    let _pinned = pool.pin(Prompt::new(&prompt(1, 4))).unwrap();
    pool.invalidate_all();
    assert_eq!(pool.announced(), 0);
}

#[test]
fn invalidating_all_empties_host_memory_and_voids_an_offload() {
    let mut pool = Pool::with_host(16, 16);
    pool.serve(&prompt(1, 4));
    pool.move_to_host();
    pool.cache(&prompt(2, 4));
    let offload = pool.begin_offload(usize::MAX).unwrap();
    pool.invalidate_all();
    pool.finish_offload(offload, |_| true).unwrap();
    assert_eq!((pool.host_stats().used_blocks, pool.block_counts().free), (0, 16));
}

#[test]
fn invalidating_all_voids_a_load_from_host_memory() {
    let mut pool = Pool::with_host(8, 8);
    pool.serve(&prompt(1, 4));
    pool.move_to_host();
    let (sequence, load) = pool.admit_loading(&prompt(1, 4));
    pool.invalidate_all();
    pool.finish_load(load.unwrap(), |_| Some(0)).unwrap();
    assert_eq!((pool.stop_loading(&sequence), pool.hit(&prompt(1, 4))), (Ok(0), 0));
}

#[test]
fn a_block_whose_copy_failed_is_copied_again_or_counted() {
    let mut pool = Pool::with_host(8, 8);
    pool.cache(&prompt(1, 4));
    let offload = pool.begin_offload(usize::MAX).unwrap();
    pool.finish_offload(offload, |_| false).unwrap();
    pool.move_to_host();
    assert_eq!(pool.cached(&prompt(1, 4)) as u64 + pool.host_stats().missed_blocks, 4);
}

#[test]
fn a_sequence_is_told_to_wait_only_for_copies_that_can_be_made() {
    let mut pool = Pool::with_host(32, 8);
    (1..=7).for_each(|number| pool.cache(&prompt(number, 4)));
    let (sequence, _) = pool.admit_loading(&prompt(8, 24));
    assert!(pool.begin_offload_for(&sequence, usize::MAX).unwrap().is_none());
    assert_eq!((pool.num_transfers(), pool.would_lose_blocks(&sequence)), (0, Ok(false)));
}

#[test]
fn invalidating_all_stops_a_sequence_that_has_no_blocks() {
    let mut pool = Pool::with_groups(8, [Group::Cross]);
    let sequence = pool.prefill(Prompt::new(&prompt(1, 2)));
    pool.invalidate_all();
    assert_eq!(pool.num_valid(&sequence), Ok(0));
}

#[test]
fn a_prompt_that_has_waited_for_its_copies_loses_no_block() {
    let mut pool = Pool::with(64, |it| it.groups([Group::Full, window(8)]).host_blocks(256));
    (1..100).for_each(|number| _ = pool.serve(&prompt(number, 4)));
    let before = pool.host_stats().missed_blocks;
    pool.serve(&prompt(100, 24));
    assert_eq!(pool.host_stats().missed_blocks, before);
}

#[test]
fn a_sequence_is_told_to_wait_until_its_copies_have_given_their_blocks_back() {
    let mut pool = Pool::with_host(16, 64);
    pool.cache(&prompt(1, 15));
    let sequence = pool.admit(Prompt::new(&prompt(2, 12))).unwrap();
    let offload = pool.begin_offload_for(&sequence, usize::MAX).unwrap().unwrap();
    assert_eq!((pool.num_available_blocks(), pool.would_lose_blocks(&sequence)), (1, Ok(true)));
    pool.finish_offload(offload, |_| true).unwrap();
    assert_eq!(pool.would_lose_blocks(&sequence), Ok(false));
}
