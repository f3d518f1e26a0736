//! One real server.

use std::time::{Duration, Instant};

use anyhow::Result;
use infermem_testredis::{Server, wait_until};
use infermem_tier::{RemoteError, Store, conformance::Samples};
use rstest::rstest;

use crate::{cause, name, patient};

/// Scripts that damage the value at `KEYS[1]`. `KEYS[2]` has another block's.
#[rstest]
#[case::cut("redis.call('SET', KEYS[1], redis.call('GETRANGE', KEYS[1], 0, -2))")]
#[case::cut_in_the_header("redis.call('SET', KEYS[1], redis.call('GETRANGE', KEYS[1], 0, 50))")]
#[case::emptied("redis.call('SET', KEYS[1], '')")]
#[case::flipped("redis.call('SETBIT', KEYS[1], 900, 1 - redis.call('GETBIT', KEYS[1], 900))")]
#[case::other_version("redis.call('SETRANGE', KEYS[1], 4, '\\2')")]
#[case::other_length("redis.call('SETRANGE', KEYS[1], 47, '\\127')")]
#[case::swapped("redis.call('SET', KEYS[1], redis.call('GET', KEYS[2]))")]
#[case::swapped_below_the_label(
    "redis.call('SETRANGE', KEYS[1], 48, redis.call('GETRANGE', KEYS[2], 48, -1))"
)]
#[case::a_byte_longer("redis.call('APPEND', KEYS[1], 'x')")]
#[case::huge("redis.call('SETRANGE', KEYS[1], 64000000, 'x')")]
#[case::a_list("redis.call('DEL', KEYS[1]); redis.call('RPUSH', KEYS[1], 'x')")]
#[ignore = "needs a server"]
fn a_damaged_value_is_a_miss_until_the_next_put(#[case] script: &str) -> Result<()> {
    let (server, samples) = (Server::start()?, Samples::new(1000));
    let store = patient(&server.url()).build()?;
    samples.put(&store, 0..3)?;
    server.command(&["EVAL", script, "2", &name(samples.key(1)), &name(samples.key(2))])?;
    assert_eq!(samples.served(&store, 0..3)?, [0, 2]);
    assert!(server.statistic("total_net_output_bytes")? < 100_000, "it read the whole value");
    assert_eq!(store.contains(&samples.keys(0..3))?, [true, false, true]);
    samples.put(&store, 0..3)?;
    assert_eq!(samples.served(&store, 0..3)?, [0, 1, 2]);
    Ok(())
}

#[test]
#[ignore = "needs a server"]
fn names_and_values_are_those_of_format_1() -> Result<()> {
    let (server, samples) = (Server::start()?, Samples::new(258));
    samples.put(&patient(&server.url()).build()?, [0])?;
    let (key, bytes) = (samples.key(0), samples.bytes(0));
    let mut client = redis::Client::open(server.url())?.get_connection()?;
    let value: Vec<u8> = redis::cmd("GET").arg(name(key)).query(&mut client)?;
    let label = [&b"IMKV\x01\0\0\0"[..], key.as_bytes(), &[2, 1, 0, 0, 0, 0, 0, 0]].concat();
    assert_eq!(value, [&label[..], &key.checksum(&bytes), &bytes].concat());
    Ok(())
}

#[test]
#[ignore = "needs a server"]
fn put_replaces_what_is_plainly_not_the_block_unread() -> Result<()> {
    let (server, samples) = (Server::start()?, Samples::new(1000));
    let store = patient(&server.url()).build()?;
    samples.put(&store, 0..2)?;
    server.command(&["COPY", &name(samples.key(0)), &name(samples.key(2))])?;
    server.command(&["APPEND", &name(samples.key(1)), "x"])?;
    server.command(&["HSET", &name(samples.key(3)), "field", "value"])?;
    samples.put(&store, 0..4)?;
    assert_eq!(samples.served(&store, 0..4)?, [0, 1, 2, 3]);
    Ok(())
}

#[test]
#[ignore = "needs a server"]
fn a_block_that_the_server_has_is_not_sent_again() -> Result<()> {
    let (server, samples) = (Server::start()?, Samples::new(1 << 20));
    samples.put(&patient(&server.url()).build()?, 0..3)?;
    let before = server.statistic("total_net_input_bytes")?;
    samples.put(&patient(&server.url()).build()?, 0..4)?;
    assert_eq!((server.statistic("total_net_input_bytes")? - before) >> 20, 1);
    Ok(())
}

#[test]
#[ignore = "needs a server"]
fn every_use_renews_the_expiry() -> Result<()> {
    let (server, samples) = (Server::start()?, Samples::new(8));
    let store = patient(&server.url()).expiry(Duration::from_secs(1000)).build()?;
    let name = name(samples.key(0));
    let renews = |what: &str| -> Result<()> {
        let left: u64 = server.command(&["TTL", &name])?[0].parse()?;
        assert!((900..=1000).contains(&left), "{left} seconds are left after {what}");
        server.command(&["EXPIRE", &name, "100"]).map(drop)
    };
    samples.put(&store, [0])?;
    renews("the first put")?;
    store.contains(&samples.keys([0]))?;
    renews("contains")?;
    samples.served(&store, [0])?;
    renews("get")?;
    samples.put(&store, [0])?;
    renews("another put")
}

#[test]
#[ignore = "needs a server"]
fn a_lookup_resets_the_servers_clock_of_use() -> Result<()> {
    let (server, samples) = (Server::start()?, Samples::new(8));
    let store = patient(&server.url()).build()?;
    let idle_seconds = |number| -> Result<u64> {
        Ok(server.command(&["OBJECT", "IDLETIME", &name(samples.key(number))])?[0].parse()?)
    };
    samples.put(&store, 0..2)?;
    wait_until("the blocks have aged", || Ok(idle_seconds(0)? >= 2))?;
    store.contains(&samples.keys([0]))?;
    assert!(idle_seconds(0)? < idle_seconds(1)?);
    Ok(())
}

#[test]
#[ignore = "needs a server"]
fn a_prompt_expires_from_its_end_and_at_most_a_hundredth_early() -> Result<()> {
    let (server, samples) = (Server::start()?, Samples::new(8));
    let store = patient(&server.url()).expiry(Duration::from_secs(100)).build()?;
    samples.put_prompt(&store, 0..3000)?;
    let end_ms = |number| -> Result<u64> {
        Ok(server.command(&["PEXPIRETIME", &name(samples.key(number))])?[0].parse()?)
    };
    let ends_ms = (0..=1000).step_by(50).map(end_ms).collect::<Result<Vec<_>>>()?;
    assert!(ends_ms.is_sorted_by(|earlier, later| *earlier >= later + 50), "{ends_ms:?}");
    let start = Instant::now();
    store.contains(&samples.keys(0..3000))?;
    let left_ms: u128 = server.command(&["PTTL", &name(samples.key(2999))])?[0].parse()?;
    assert!(left_ms + start.elapsed().as_millis() + 2 >= 99_000, "{left_ms}");
    Ok(())
}

#[test]
#[ignore = "needs a server"]
fn a_server_set_up_as_the_manual_says_loses_a_prompt_from_its_end() -> Result<()> {
    let (server, samples) = (Server::start()?, Samples::new(30_000));
    let store = patient(&server.url()).build()?;
    samples.put_prompt(&store, 0..600)?;
    // Room for about 300 more.
    server.limit_memory(server.statistic("used_memory")? * 3 / 2)?;
    samples.put_prompt(&store, 600..1010)?;
    server.limit_memory(0)?;
    let found = store.contains(&samples.keys(0..1010))?;
    let num_kept = found[..600].iter().filter(|&&is_kept| is_kept).count();
    let num_hit = found.iter().take_while(|&&is_kept| is_kept).count();
    // The server evicts the worst of a sample, so the cut is ragged.
    assert!(num_kept < 560 && num_hit * 10 >= num_kept * 8, "{num_hit} of {num_kept}");
    assert_eq!(found[600..], [true; 410]);
    Ok(())
}

#[test]
#[ignore = "needs a server"]
fn a_prefix_is_only_text_and_clear_touches_no_key() -> Result<()> {
    let (server, samples) = (Server::start()?, Samples::new(8));
    server.command(&["SET", "not ours", "kept"])?;
    let prefixes = ["", "*", "a", "a:1", "{a}", "%7Ba%7D", "é\r\nFLUSHALL\r\n"];
    let stores = prefixes.map(|text| patient(&server.url()).key_prefix(text).build().unwrap());
    for (number, store) in stores.iter().enumerate() {
        samples.put(store, [number])?;
        store.clear()?;
    }
    for (number, store) in stores.iter().enumerate() {
        assert_eq!(samples.served(store, 0..stores.len())?, [number]);
    }
    assert_eq!(server.command(&["GET", "not ours"])?, ["kept"]);
    assert_eq!(server.command(&["EXISTS", &format!("%7Ba%7D:1:{}", samples.key(4))])?, ["1"]);
    Ok(())
}

#[test]
#[ignore = "needs a server"]
fn a_server_may_be_down_at_first_and_restart_at_any_time() -> Result<()> {
    let (mut server, samples) = (Server::start()?, Samples::new(100_000));
    server.kill();
    let store = patient(&server.url()).build()?;
    assert!(matches!(cause(samples.put(&store, [0])), RemoteError::Connection { .. }));
    for number in 0..3 {
        // After the first, the store has an idle connection to a server that is gone.
        server.restart()?;
        assert_eq!(samples.put(&store, [number])?, []);
        assert_eq!(samples.served(&store, 0..3)?, [number]);
    }
    Ok(())
}

#[test]
#[ignore = "needs a server"]
fn a_full_server_refuses_or_evicts_as_it_was_told() -> Result<()> {
    let (server, samples) = (Server::start()?, Samples::new(100_000));
    let store = patient(&server.url()).build()?;
    let fill = || (0..100).try_for_each(|number| samples.put(&store, [number]).map(drop));
    server.command(&["CONFIG", "SET", "maxmemory", "6mb"])?;
    assert!(cause(fill()).to_string().contains("OOM"));
    assert_eq!(samples.served(&store, [0])?, [0]);
    server.command(&["CONFIG", "SET", "maxmemory-policy", "allkeys-lru"])?;
    fill()?;
    assert!((1..100).contains(&samples.served(&store, 0..100)?.len()));
    Ok(())
}
