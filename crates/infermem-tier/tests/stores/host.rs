use infermem_tier::conformance::{self, Samples};
use infermem_tier::{HostStore, Result, Store};

#[test]
fn it_conforms() {
    conformance::run(HostStore::new);
    conformance::run_eviction_order(HostStore::new);
}

#[test]
fn it_fills_its_budget_to_the_byte() -> Result<()> {
    let (store, small, large) = (HostStore::new(400), Samples::new(100), Samples::new(250));
    assert_eq!(small.put(&store, 0..4)?, []);
    assert_eq!(store.used_bytes(), Some(400));
    assert_eq!(large.put(&store, [0])?, small.keys(0..3));
    assert_eq!(store.used_bytes(), Some(350));
    Ok(())
}

#[test]
fn it_evicts_what_was_used_longest_ago() -> Result<()> {
    let (store, samples) = (HostStore::new(400), Samples::new(100));
    samples.put(&store, 0..4)?;
    store.contains(&samples.keys([1]))?;
    samples.put(&store, [0])?;
    assert_eq!(samples.put(&store, 4..8)?, samples.keys([2, 3, 1, 0]));
    Ok(())
}

#[test]
fn a_prompt_is_evicted_from_its_end() -> Result<()> {
    let (store, samples) = (HostStore::new(1000 * 100), Samples::new(100));
    assert_eq!(samples.put_prompt(&store, 0..600)?, []);
    assert_eq!(samples.put_prompt(&store, 600..1010)?, samples.keys((590..600).rev()));
    assert_eq!(samples.served(&store, 0..600)?, Vec::from_iter(0..590));
    assert_eq!(store.used_bytes(), Some(1000 * 100));
    // Reading the first prompt, from its start, has not changed the order.
    assert_eq!(samples.put(&store, [2000])?, samples.keys([589]));
    Ok(())
}

#[test]
fn it_serves_the_very_block_and_frees_it_on_eviction() -> Result<()> {
    let (store, samples) = (HostStore::new(100), Samples::new(100));
    let pool = samples.pool(1)?;
    store.put(&[(samples.key(0), pool.take()?)], &mut Vec::new())?;
    assert!(pool.take().is_err());
    assert!(store.get(&samples.keys([0]), &pool)?[0].is_some());
    samples.put(&store, [1])?;
    pool.take().map(drop)
}

#[test]
fn with_no_budget_it_keeps_nothing_and_says_so() -> Result<()> {
    let (store, samples) = (HostStore::new(0), Samples::new(100));
    assert_eq!(samples.put(&store, 0..2)?, samples.keys(0..2));
    assert_eq!(samples.served(&store, 0..2)?, []);
    Ok(())
}
