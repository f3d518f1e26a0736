//! Three servers that share the slots.

use anyhow::Result;

use crate::{Options, Server, wait_until};

const NUM_NODES: usize = 3;
const NUM_SLOTS: usize = 16384;

/// Three primaries with no replicas. Two go on serving their slots when the third is down.
#[derive(Debug)]
pub struct Cluster {
    /// Each has a third of the slots, in order.
    pub nodes: Vec<Server>,
}

impl Cluster {
    /// Starts the nodes, and waits until they agree.
    pub fn start(options: &Options) -> Result<Self> {
        let mut nodes = Vec::<Server>::new();
        for index in 0..NUM_NODES {
            let node = Server::launch(options.clone(), Some(&nodes))?;
            let (first, end) = (index * NUM_SLOTS / NUM_NODES, (index + 1) * NUM_SLOTS / NUM_NODES);
            node.command(&[
                "CLUSTER",
                "ADDSLOTSRANGE",
                &first.to_string(),
                &(end - 1).to_string(),
            ])?;
            node.command(&["CLUSTER", "SET-CONFIG-EPOCH", &(index + 1).to_string()])?;
            for other in &nodes {
                let [port, bus] = [other.port, other.bus_port.unwrap_or(0)].map(|p| p.to_string());
                node.command(&["CLUSTER", "MEET", "127.0.0.1", &port, &bus])?;
            }
            nodes.push(node);
        }
        let cluster = Self { nodes };
        cluster.wait_until_whole()?;
        Ok(cluster)
    }

    /// Waits until every node sees every slot served.
    pub fn wait_until_whole(&self) -> Result<()> {
        self.nodes.iter().try_for_each(|node| {
            wait_until("the cluster is whole", || {
                let info = node.command(&["CLUSTER", "INFO"])?.concat();
                Ok(info.contains("cluster_state:ok")
                    && info.contains(&format!("cluster_slots_ok:{NUM_SLOTS}")))
            })
        })
    }
}
