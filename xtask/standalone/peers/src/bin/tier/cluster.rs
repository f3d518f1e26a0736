//! `RemoteStore` beside the `redis` crate's cluster client, on three nodes on loopback.
//!
//! Both read the same values in pipelines of one size. The peer checks no checksum, and leaves each
//! value where the crate has put it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use infermem::Device;
use infermem::tier::{BlockPool, Key, Namespace, RemoteStore, Store};
use infermem_testredis::Cluster;
use redis::Value;
use redis::cluster::{ClusterClient, ClusterConnection, cluster_pipe};

use crate::plain::BATCH_BYTES;
use crate::rig::seconds;
use crate::{Args, BLOCK_BYTES};

const BATCH_BLOCKS: usize = BATCH_BYTES / BLOCK_BYTES;
/// How many blocks are asked for in one call while something is amiss.
const NUM_ASKED: usize = 30;
const TIMEOUT: Duration = Duration::from_secs(1);

/// Reads blocks, and gives the number that came back.
type Get<'a> = &'a mut dyn FnMut(&[Key]) -> Result<usize>;

pub fn compare(args: &Args) -> Result<()> {
    if let Err(error) = infermem_testredis::version() {
        args.report().text(&format!("tier/cluster: skipped: {error}"));
        return Ok(());
    }
    let mut cluster = Cluster::start(&Default::default())?;
    let url = cluster.nodes[1].url();
    let store = RemoteStore::builder(&url).timeout(TIMEOUT).build()?;
    let client = ClusterClient::builder([&*url]).response_timeout(TIMEOUT).build()?;
    let mut connection = client.get_connection()?;

    let (pool, namespace) =
        (BlockPool::new(&Device::host(), BLOCK_BYTES, NUM_ASKED)?, Namespace::new([]));
    let keys = Vec::from_iter((0..args.blocks.get()).map(|at| namespace.key(&[0; 32], at, 0)));
    for &key in &keys {
        store.put(&[(key, pool.take()?)], &mut Vec::new())?;
    }
    let mut ours = |keys: &[Key]| Ok(store.get(keys, &pool)?.iter().flatten().count());
    let mut theirs = |keys: &[Key]| get(&mut connection, keys);
    let load = |get: Get<'_>| {
        seconds(|| {
            let num_read: Result<usize> = keys.chunks(BATCH_BLOCKS).map(get).sum();
            ensure!(num_read? == keys.len(), "blocks are missing");
            Ok(())
        })
    };
    let peer = "the redis crate's cluster client";
    args.compare("tier/cluster/get", peer, [&mut || load(&mut ours), &mut || load(&mut theirs)])?;

    let asked = &keys[..NUM_ASKED.min(keys.len())];
    let mut tell = |situation: &str| {
        let mut clients: [Get<'_>; 2] = [&mut ours, &mut theirs];
        let [ours, theirs] = clients.each_mut().map(|get| {
            let start = Instant::now();
            let outcome = get(asked)
                .map_or_else(|error| format!("`{:.70}`", error.to_string()), |n| n.to_string());
            format!("{outcome} in {:.2} s", start.elapsed().as_secs_f64())
        });
        let count = asked.len();
        args.report()
            .text(&format!("tier/cluster, {count} blocks, {situation}: {ours}, against {theirs}"));
    };
    move_slot(&cluster, &name(asked[0]))?;
    tell("one of which has moved");
    cluster.nodes[0].pause()?;
    tell("a node is silent");
    tell("it still is");
    cluster.nodes[0].kill();
    tell("it is dead");
    Ok(())
}

fn name(key: Key) -> String {
    format!("infermem:1:{key}")
}

/// The number of values that came back.
fn get(connection: &mut ClusterConnection, keys: &[Key]) -> Result<usize> {
    let mut pipeline = cluster_pipe();
    for &key in keys {
        pipeline.get(name(key));
    }
    let values: Vec<Value> = pipeline.query(connection)?;
    Ok(values.iter().filter(|value| matches!(value, Value::BulkString(_))).count())
}

/// Hands the slot of `name`, with its values, to the next node.
fn move_slot(cluster: &Cluster, name: &str) -> Result<()> {
    let slot = cluster.nodes[0].command(&["CLUSTER", "KEYSLOT", name])?.remove(0);
    let owner = cluster.nodes.iter().position(|node| node.command(&["STRLEN", name]).is_ok());
    let owner = owner.context("no node serves the slot")?;
    let (from, to) = (&cluster.nodes[owner], &cluster.nodes[(owner + 1) % cluster.nodes.len()]);
    let (from_id, to_id) = (from.command(&["CLUSTER", "MYID"])?, to.command(&["CLUSTER", "MYID"])?);
    to.command(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &from_id[0]])?;
    let port = to.address().replace("127.0.0.1:", "");
    for name in from.command(&["CLUSTER", "GETKEYSINSLOT", &slot, "1000"])? {
        from.command(&["MIGRATE", "127.0.0.1", &port, &name, "0", "10000"])?;
    }
    for node in [to, from] {
        node.command(&["CLUSTER", "SETSLOT", &slot, "NODE", &to_id[0]])?;
    }
    Ok(())
}
