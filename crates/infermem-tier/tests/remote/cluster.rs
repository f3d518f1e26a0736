//! Three real nodes.

use std::time::{Duration, Instant};

use anyhow::Result;
use infermem_testredis::{Cluster, Options, Server, wait_until};
use infermem_tier::{RemoteError, RemoteStore, Store, conformance::Samples};
use rstest::rstest;

use crate::{add_user, cause, name, patient};

fn slot(cluster: &Cluster, number: usize) -> String {
    let name = name(samples().key(number));
    cluster.nodes[1].command(&["CLUSTER", "KEYSLOT", &name]).unwrap().remove(0)
}

/// Those of the numbers whose blocks belong on the first node, and the rest.
fn split(cluster: &Cluster, numbers: std::ops::Range<usize>) -> (Vec<usize>, Vec<usize>) {
    numbers.partition(|&number| slot(cluster, number).parse::<usize>().unwrap() < 16384 / 3)
}

fn samples() -> Samples {
    Samples::new(1000)
}

fn id(node: &Server) -> String {
    node.command(&["CLUSTER", "MYID"]).unwrap().remove(0)
}

#[rstest]
#[case::killed(false)]
#[case::silent(true)]
#[ignore = "needs a server"]
fn two_nodes_serve_on_while_the_third_is_down(#[case] is_silent: bool) -> Result<()> {
    const TIMEOUT: Duration = Duration::from_secs(2);
    let (mut cluster, samples) = (Cluster::start(&Options::default())?, samples());
    let builder = RemoteStore::builder(&cluster.nodes[0].url()).timeout(TIMEOUT);
    let store = builder.clone().build()?;
    samples.put(&store, 0..30)?;
    if is_silent {
        cluster.nodes[0].pause()?
    } else {
        cluster.nodes[0].kill()
    }

    // Only this call may wait.
    assert_eq!(samples.served(&store, 0..30)?, split(&cluster, 0..30).1);
    let (start, mut first) = (Instant::now(), 30);
    // Long enough for the others to declare the node failed, and for several attempts to reach it.
    while start.elapsed() < 3 * TIMEOUT {
        let (numbers, call) = (first..first + 30, Instant::now());
        let (lost, kept) = split(&cluster, numbers.clone());
        assert_eq!(samples.put(&store, numbers.clone())?, samples.keys(lost));
        assert_eq!(store.contains(&samples.keys(kept.clone()))?, vec![true; kept.len()]);
        assert_eq!(samples.served(&store, numbers)?, kept);
        assert!(call.elapsed() < TIMEOUT, "a call waited for the node");
        first += 30;
        std::thread::sleep(Duration::from_millis(100));
    }
    assert!(cause(store.flush()).to_string().contains(&cluster.nodes[0].address()));
    store.flush()?;

    let late = builder.seed(&cluster.nodes[2].url()).build()?;
    assert_eq!(samples.served(&late, 0..30)?, split(&cluster, 0..30).1);

    if is_silent {
        cluster.nodes[0].resume()?
    } else {
        cluster.nodes[0].restart()?
    }
    cluster.wait_until_whole()?;
    wait_until("the node is used again", || Ok(samples.put(&store, 0..60)?.is_empty()))?;
    assert_eq!(samples.served(&store, 0..60)?, Vec::from_iter(0..60));
    Ok(())
}

#[test]
#[ignore = "needs a server"]
fn with_every_node_down_calls_fail_until_they_return() -> Result<()> {
    let (mut cluster, samples) = (Cluster::start(&Options::default())?, samples());
    let store = patient(&cluster.nodes[0].url()).build()?;
    samples.put(&store, 0..30)?;
    cluster.nodes.iter_mut().for_each(Server::kill);
    for _ in 0..2 {
        assert!(matches!(cause(samples.put(&store, 0..30)), RemoteError::Connection { .. }));
    }
    cluster.nodes.iter_mut().try_for_each(Server::restart)?;
    wait_until("all are used", || Ok(samples.put(&store, 0..30).is_ok_and(|l| l.is_empty())))?;
    assert_eq!(samples.served(&store, 0..30)?, Vec::from_iter(0..30));
    Ok(())
}

#[test]
#[ignore = "needs a server"]
fn a_block_is_found_while_its_slot_moves_and_after() -> Result<()> {
    let (cluster, samples) = (Cluster::start(&Options::default())?, samples());
    let [from, to, _] = &cluster.nodes[..] else { unreachable!() };
    cluster.nodes.iter().try_for_each(|node| add_user(node, "~infermem:*"))?;
    let store = patient(&format!("redis://engine:secret@{}", from.address())).build()?;
    samples.put(&store, 0..30)?;
    let number = split(&cluster, 0..30).0[0];
    let (slot, name, address) = (slot(&cluster, number), name(samples.key(number)), to.address());
    let (host, port) = address.split_once(':').unwrap();
    let has_said = |code| from.command(&["INFO", "errorstats"]).unwrap().concat().contains(code);

    to.command(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &id(from)])?;
    from.command(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &id(to)])?;
    from.command(&["MIGRATE", host, port, &name, "0", "10000"])?;
    assert_eq!(samples.served(&store, 0..30)?, Vec::from_iter(0..30));
    assert!(has_said("errorstat_ASK"));

    for node in [to, from] {
        node.command(&["CLUSTER", "SETSLOT", &slot, "NODE", &id(to)])?;
    }
    assert_eq!(samples.served(&store, 0..30)?, Vec::from_iter(0..30));
    assert!(has_said("errorstat_MOVED"));
    from.command(&["CONFIG", "RESETSTAT"])?;
    assert_eq!(samples.served(&store, [number])?, [number]);
    assert!(!has_said("errorstat_MOVED"), "the move was not remembered");
    Ok(())
}

#[test]
#[ignore = "needs a server"]
fn a_dead_nodes_slots_are_followed_to_their_new_owner() -> Result<()> {
    let (mut cluster, samples) = (Cluster::start(&Options::default())?, samples());
    let store = patient(&cluster.nodes[0].url()).build()?;
    samples.put(&store, 0..30)?;
    let dead = id(&cluster.nodes[0]);
    cluster.nodes[0].kill();
    assert!(!samples.put(&store, 0..30)?.is_empty());
    for node in &cluster.nodes[1..] {
        node.command(&["CLUSTER", "FORGET", &dead])?;
    }
    cluster.nodes[1].command(&["CLUSTER", "ADDSLOTSRANGE", "0", "5460"])?;
    wait_until("the heir is used", || Ok(samples.put(&store, 0..30)?.is_empty()))?;
    assert_eq!(samples.served(&store, 0..30)?, Vec::from_iter(0..30));
    Ok(())
}

#[test]
#[ignore = "needs a server"]
fn blocks_spread_despite_braces_in_the_prefix_and_no_right_to_the_layout() -> Result<()> {
    let (cluster, samples) = (Cluster::start(&Options::default())?, samples());
    for node in &cluster.nodes {
        node.command(&["ACL", "SETUSER", "engine", "on", ">secret", "~*", "+@all", "-cluster"])?;
    }
    let url = format!("redis://engine:secret@{}", cluster.nodes[0].address());
    let store = patient(&url).key_prefix("{tag}").build()?;
    assert_eq!(samples.put(&store, 0..90)?, []);
    assert_eq!(samples.served(&store, 0..90)?, Vec::from_iter(0..90));
    for node in &cluster.nodes {
        assert!(node.command(&["DBSIZE"])?[0].parse::<usize>()? > 15);
    }
    Ok(())
}
