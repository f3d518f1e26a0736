//! What a store is given, and the handles that it is given it with.

use super::harness::{Pool, tokens, window};
use crate::{Event, Group, Media, Medium, Prompt, transfer::Save};

impl Pool {
    /// Finishes saves until a check comes.
    fn next_check(&mut self) -> Save {
        loop {
            let save = self.begin_save(0, usize::MAX).unwrap();
            if save.is_check() {
                return save;
            }
            self.finish_save(save, |_| false, None).unwrap();
        }
    }

    /// Caches four blocks that any request can hit, and two after them that are private.
    fn cache_with_a_private_end(&mut self) {
        let (tokens, media) = (tokens(0, 25), [Media::new(17..20, b"image")]);
        let sequence = self.prefill(Prompt::new(&tokens[..21]).media(&media));
        self.truncate(&sequence, 16).unwrap();
        self.step(&sequence, &tokens[16..]);
        self.release(sequence).unwrap();
    }
}

#[test]
fn the_blocks_before_private_ones_are_saved() {
    let mut pool = Pool::with(16, |builder| builder.num_tiers(1));
    pool.cache_with_a_private_end();
    let mut num_saved = 0;
    while let Some(save) = pool.begin_save(0, usize::MAX) {
        num_saved += save.blocks().len();
        pool.finish_save(save, |_| false, None).unwrap();
    }
    assert!(num_saved >= 4, "{num_saved} saved, and {} missed", pool.num_missed(0));
}

#[test]
#[expect(deprecated, reason = "leases of unsaved blocks must keep working")]
fn the_blocks_before_private_ones_are_leased_again() {
    let mut pool = Pool::with(32, |builder| builder.num_tiers(1));
    // Evicted runs leave their ids to be reused, so that later runs may have lower ones.
    (1..=3).for_each(|number| pool.cache(&tokens(number * 100, 5)));
    pool.evict_idle(usize::MAX);
    pool.cache_with_a_private_end();
    let lease_all = |pool: &mut Pool| {
        let lease = pool.lease_unsaved(0, usize::MAX).unwrap();
        let num_blocks = lease.blocks().len();
        pool.end_lease(lease).unwrap();
        num_blocks
    };
    let at_first = lease_all(&mut pool);
    pool.mark_unsaved(0);
    assert_eq!(lease_all(&mut pool), at_first);
}

#[test]
fn a_check_from_another_manager_is_refused() {
    let groups = [Group::Full, window(64)];
    let mut pool = Pool::with(32, |builder| builder.num_tiers(1).groups(groups));
    let mut other = Pool::with(32, |builder| builder.num_tiers(1));
    pool.cache(&tokens(0, 17));
    other.cache(&tokens(0, 17));
    assert!(other.finish_save(pool.next_check(), |_| true, None).is_err());
}

#[test]
fn a_check_from_before_a_reset_tells_routers_nothing() {
    let mut pool = Pool::with(16, |builder| builder.num_tiers(1).events(true));
    pool.cache(&tokens(0, 17));
    let check = pool.next_check();
    pool.reset().unwrap();
    pool.cache(&tokens(0, 17));
    pool.log_saved(Medium::Disk, &check, |at| Some(at as u64));
    assert!(!pool.drain_events().any(|event| matches!(event, Event::Offloaded { .. })));
}

#[test]
fn a_block_that_left_the_device_unsaved_is_saved_when_it_returns() {
    let mut pool = Pool::with(8, |builder| builder.num_tiers(1).host_blocks(8));
    let tokens = tokens(0, 17);
    pool.cache(&tokens);
    let offload = pool.begin_offload(usize::MAX).unwrap();
    pool.finish_offload(offload, |_| true).unwrap();
    pool.evict_idle(usize::MAX);

    let sequence = pool.admit(Prompt::new(&tokens)).unwrap();
    let wanted = pool.expect_load(&sequence, Prompt::new(&tokens)).unwrap().unwrap();
    let load = pool.begin_load(&wanted, |_| false).unwrap();
    pool.finish_load(load, |_| Some(0)).unwrap();
    assert_eq!(pool.stop_loading(&sequence), Ok(16));
    let save = pool.begin_save(0, usize::MAX);
    assert_eq!(save.map(|save| save.blocks().len()), Some(4));
}

#[test]
fn the_digest_of_an_evicted_end_does_not_name_what_replaces_it() {
    let mut pool = Pool::with(32, |builder| builder.num_tiers(1));
    pool.cache(&tokens(0, 33));
    let save = pool.begin_save(0, usize::MAX).unwrap();
    let digest = save.prefix().digests().last().copied();
    pool.finish_save(save, |_| false, digest).unwrap();
    let check = pool.next_check();
    pool.finish_save(check, |_| false, None).unwrap();
    pool.evict_idle(2);

    let other = [tokens(0, 24), tokens(100, 17)].concat();
    let sequence = pool.admit(Prompt::new(&other)).unwrap();
    let wanted = pool.expect_load(&sequence, Prompt::new(&other)).unwrap().unwrap();
    pool.stop_loading(&sequence).unwrap();
    pool.step(&sequence, &other[24..]);
    for expected in &wanted.prefix().digests()[6..] {
        let save = pool.begin_save(0, 1).unwrap();
        assert_eq!(save.prefix().digests().last(), Some(expected));
        pool.finish_save(save, |_| false, None).unwrap();
    }
}
