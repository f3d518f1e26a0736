//! How much of what a server keeps can be hit.

use anyhow::Result;
use infermem_testredis::{Cluster, Options, Server, wait_until};
use rstest::rstest;

use crate::engine::Engine;
use crate::{PATIENCE, patient};

/// The blocks of a long prompt.
const LONG: usize = 256;

fn engine(server: &Server) -> Result<Engine> {
    Engine::with_room(patient(server).build()?, PATIENCE, LONG)
}

#[test]
#[ignore = "needs a server"]
fn nine_tenths_of_what_a_full_server_keeps_can_be_hit() -> Result<()> {
    let server = Server::start()?;
    server.limit_memory(64 << 20)?;
    let mut writer = engine(&server)?;
    for prompt in 0..150 {
        writer.serve_blocks(prompt, LONG)?;
        writer.flush()?;
    }
    // Replies take memory too, so counting the hits would evict.
    server.limit_memory(0)?;
    let num_kept: usize = server.command(&["DBSIZE"])?[0].parse()?;
    assert!((10 * LONG..50 * LONG).contains(&num_kept), "it keeps {num_kept} blocks");
    let mut reader = engine(&server)?;
    let num_hit = (0..150).map(|prompt| reader.probe(prompt, LONG)).sum::<Result<usize>>()?;
    assert!(10 * num_hit >= 9 * num_kept, "{num_hit} of {num_kept} blocks can be hit");
    Ok(())
}

fn expire_all(server: &mut Server) -> Result<()> {
    for name in server.command(&["KEYS", "*"])? {
        server.command(&["PEXPIRE", &name, "1"])?;
    }
    wait_until("the blocks expire", || Ok(server.command(&["KEYS", "*"])?.is_empty()))
}

/// The conversation stays on the device, so no lookup shows that its first turn is gone.
#[rstest]
#[case::restart(Server::restart)]
#[case::expiry(expire_all)]
#[ignore = "needs a server"]
fn a_flush_puts_back_what_the_server_forgot(
    #[case] forget: fn(&mut Server) -> Result<()>,
) -> Result<()> {
    const TURN: usize = 8;
    let mut server = Server::start()?;
    let mut writer = engine(&server)?;
    writer.serve_blocks(0, TURN)?;
    writer.flush()?;
    forget(&mut server)?;
    for turn in 2..=11 {
        assert_eq!(writer.serve_blocks(0, turn * TURN)?, (turn - 1) * TURN);
    }
    writer.flush()?;
    assert_eq!(engine(&server)?.probe(0, 11 * TURN)?, 11 * TURN);
    Ok(())
}

/// Format 1 spreads a prompt over every node. `docs/stores.md` says why it must.
#[test]
#[ignore = "needs a server"]
fn with_a_node_down_hits_are_short_but_right_and_prompt() -> Result<()> {
    const NUM_PROMPTS: u32 = 40;
    const NUM_BLOCKS: usize = 64;
    let mut cluster = Cluster::start(&Options::default())?;
    let (mut writer, mut reader) = (engine(&cluster.nodes[1])?, engine(&cluster.nodes[1])?);
    for prompt in 0..NUM_PROMPTS {
        writer.serve_blocks(prompt, NUM_BLOCKS)?;
        writer.flush()?;
        assert_eq!(engine(&cluster.nodes[1])?.probe(prompt, NUM_BLOCKS)?, NUM_BLOCKS);
    }
    let mut num_hit = || -> Result<usize> {
        (0..NUM_PROMPTS).map(|prompt| reader.probe(prompt, NUM_BLOCKS)).sum()
    };
    let num_stored = NUM_PROMPTS as usize * NUM_BLOCKS;

    cluster.nodes[0].command(&["SAVE"])?;
    cluster.nodes[0].kill();
    // Each block is there with odds of 2/3, so the mean hit is 2. A probe that waited for the
    // timeout would fail as stuck.
    let mean_hit = num_hit()? as f64 / f64::from(NUM_PROMPTS);
    assert!((1.0..4.0).contains(&mean_hit), "the mean hit is {mean_hit} blocks");

    cluster.nodes[0].restart()?;
    cluster.wait_until_whole()?;
    wait_until("every prompt hits whole again", || Ok(num_hit()? == num_stored))
}
