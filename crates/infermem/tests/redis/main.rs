//! `KvCache` over real servers that fail. These tests are ignored here, and run by
//! `cargo xtask conformance redis`. Every hit's bytes are checked.

mod engine;
mod prefixes;
mod secrets;

use std::thread;
use std::time::Duration;

use anyhow::Result;
use infermem::tier::{RemoteStore, RemoteStoreBuilder};
use infermem_testredis::{Cluster, Options, Server, wait_until};
use rstest::rstest;

use engine::{Engine, NUM_BLOCKS};

/// A timeout that a busy machine does not reach.
const PATIENCE: Duration = Duration::from_secs(30);

fn patient(server: &Server) -> RemoteStoreBuilder {
    RemoteStore::builder(&server.url()).timeout(PATIENCE)
}

fn engine(server: &Server) -> Result<Engine> {
    Engine::new(patient(server).build()?, PATIENCE)
}

/// Waits until `engine` both stores a new prompt for others and loads one of theirs.
fn await_recovery(engine: &mut Engine, server: &Server) -> Result<()> {
    let mut prompt = 1 << 20;
    wait_until("the tier is used again", || {
        let mut other = self::engine(server)?;
        prompt += 2;
        other.serve_all(prompt..prompt + 1)?;
        let hits = engine.serve_all(prompt..prompt + 2)?;
        Ok(hits[0] == NUM_BLOCKS && other.serve(prompt + 1)? == NUM_BLOCKS)
    })
}

/// Scripts that damage the value at `KEYS[1]`. `KEYS[2]` has another block's.
#[rstest]
#[case::cut("redis.call('SET', KEYS[1], redis.call('GETRANGE', KEYS[1], 0, 5000))")]
#[case::flipped("redis.call('SETBIT', KEYS[1], 9999, 1 - redis.call('GETBIT', KEYS[1], 9999))")]
#[case::swapped("redis.call('SET', KEYS[1], redis.call('GET', KEYS[2]))")]
#[case::oversized("redis.call('SETRANGE', KEYS[1], 8000000, 'x')")]
#[case::a_set("redis.call('DEL', KEYS[1]); redis.call('SADD', KEYS[1], 'x')")]
#[ignore = "needs a server"]
fn a_hit_ends_at_a_damaged_value_which_is_then_replaced(#[case] script: &str) -> Result<()> {
    let server = Server::start()?;
    assert_eq!(engine(&server)?.serve_all(0..1)?, [0]);
    let names = server.command(&["KEYS", "*"])?;
    let mut hits = Vec::new();
    for (name, other) in names.iter().zip(names.iter().cycle().skip(1)) {
        server.command(&["EVAL", script, "2", name, other])?;
        let mut reader = engine(&server)?;
        hits.push(reader.serve(0)?);
        reader.flush()?;
        assert_eq!(reader.stats().unreadable_blocks, 1);
        assert_eq!(engine(&server)?.serve(0)?, NUM_BLOCKS);
    }
    hits.sort();
    assert_eq!(hits, Vec::from_iter(0..NUM_BLOCKS));
    Ok(())
}

#[test]
#[ignore = "needs a server"]
fn a_server_that_is_killed_mid_run_costs_only_hits() -> Result<()> {
    let mut server = Server::start()?;
    let (mut engine, mut num_hits) = (engine(&server)?, 0);
    for round in 0..6 {
        thread::scope(|scope| {
            // The kill lands wherever the engine has got to: in a lookup, a load or a save.
            let killer = scope.spawn(|| {
                let before = server.statistic("total_commands_processed")?;
                wait_until("the engine is at work", || {
                    Ok(server.statistic("total_commands_processed")? > before + 1000 + 97 * round)
                })?;
                // Every other restart brings back some of the blocks.
                if round % 2 == 0 {
                    server.command(&["SAVE"])?;
                }
                server.kill();
                anyhow::Ok(())
            });
            // The device keeps two prompts, so with seven every hit is the server's.
            for prompt in (0..7).cycle().take_while(|_| !killer.is_finished()) {
                num_hits += engine.serve(prompt)?;
            }
            killer.join().unwrap()
        })?;
        assert_eq!(engine.serve(100 + round as u32)?, 0);
        assert!(engine.flush().is_err());
        server.restart()?;
        await_recovery(&mut engine, &server)?;
    }
    assert!(num_hits > 100 && engine.stats().errors >= 6, "{num_hits}, {:?}", engine.stats());
    Ok(())
}

/// Whichever of the store and the cache gives up first.
#[rstest]
#[case::the_store(Duration::from_secs(2), PATIENCE)]
#[case::the_cache(PATIENCE, Duration::from_secs(2))]
#[ignore = "needs a server"]
fn no_call_of_the_engines_waits_for_a_silent_server(
    #[case] store_timeout: Duration,
    #[case] tier_timeout: Duration,
) -> Result<()> {
    let server = Server::start()?;
    let mut engine = Engine::new(patient(&server).timeout(store_timeout).build()?, tier_timeout)?;
    engine.serve_all(0..8)?;
    server.pause()?;
    for prompt in 0..4 {
        assert_eq!(engine.serve(prompt)?, 0);
    }
    assert!(engine.slowest_call < Duration::from_secs(1), "{:?}", engine.slowest_call);
    server.resume()?;
    await_recovery(&mut engine, &server)?;
    assert_eq!(engine.serve(7)?, NUM_BLOCKS);
    Ok(())
}

#[test]
#[ignore = "needs a server"]
fn a_stopped_node_costs_only_the_hits_on_it() -> Result<()> {
    let mut cluster = Cluster::start(&Options::default())?;
    let (mut writer, mut reader) = (engine(&cluster.nodes[0])?, engine(&cluster.nodes[0])?);
    writer.serve_all(0..40)?;
    assert_eq!(reader.serve_all(0..40)?, [NUM_BLOCKS; 40]);

    cluster.nodes[0].kill();
    for prompt in 40..80 {
        writer.serve(prompt)?;
        writer.settle()?;
    }
    assert!(writer.stats().is_healthy && writer.stats().errors == 0, "{:?}", writer.stats());
    let loss = writer.flush().unwrap_err().to_string();
    assert!(loss.contains(&cluster.nodes[0].address()), "{loss}");
    // Of the old prompts and of the new, some have no block on that node, and some have their first.
    for prompts in [0..40, 40..80] {
        let hits = reader.serve_all(prompts)?;
        assert!(hits.contains(&NUM_BLOCKS) && hits.contains(&0), "{hits:?}");
    }

    cluster.nodes[0].restart()?;
    cluster.wait_until_whole()?;
    let mut first = 100;
    wait_until("the node is used again", || {
        first += 10;
        writer.serve_all(first..first + 10)?;
        Ok(reader.serve_all(first..first + 10)? == [NUM_BLOCKS; 10])
    })?;
    assert_ne!(cluster.nodes[0].command(&["DBSIZE"])?, ["0"]);
    Ok(())
}

#[test]
#[ignore = "needs a server"]
fn a_prefix_in_use_outlives_one_that_expires() -> Result<()> {
    let server = Server::start()?;
    let engine = || Engine::new(patient(&server).expiry(Duration::from_secs(2)).build()?, PATIENCE);
    engine()?.serve_all(0..2)?;
    wait_until("the unused prefix expires", || {
        assert_eq!(engine()?.serve(0)?, NUM_BLOCKS);
        Ok(server.command(&["KEYS", "*"])?.len() == NUM_BLOCKS)
    })?;
    assert_eq!(engine()?.serve_all(0..2)?, [NUM_BLOCKS, 0]);
    Ok(())
}
