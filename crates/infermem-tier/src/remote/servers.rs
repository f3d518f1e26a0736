//! Which server has which slot. A server on its own is a cluster of one.
//!
//! Calls pass over a node that is down, while a thread of its own watches for its return, or for a
//! replica to take its place. Only when every node is down do calls try them again themselves.

use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use redis::Value;

use super::RemoteError;
use super::format::NUM_SLOTS;
use super::node::{Address, Dialer, Node};
use super::pipeline::Pipeline;
use crate::lock;

const WATCH_INTERVAL: Duration = Duration::from_millis(250);

/// Ranges of slots, each with its primary and then its replicas.
type SlotMap = Vec<(RangeInclusive<u16>, Vec<Address>)>;

pub(super) struct Servers {
    dialer: Arc<Dialer>,
    pub(super) seeds: Vec<Arc<Node>>,
    /// Never held during I/O.
    routes: Mutex<Routes>,
    is_watched: Mutex<bool>,
}

#[derive(Default)]
struct Routes {
    primaries: Vec<Arc<Node>>,
    replicas: Vec<Arc<Node>>,
    /// For each slot, an index into `primaries`.
    owners: Vec<Option<usize>>,
}

impl Servers {
    pub(super) fn new(dialer: Dialer, seeds: Vec<Address>) -> Arc<Self> {
        let dialer = Arc::new(dialer);
        let seeds = seeds.into_iter().map(|address| Node::new(address, &dialer)).collect();
        Arc::new(Self { dialer, seeds, routes: Mutex::default(), is_watched: Mutex::default() })
    }

    pub(super) fn owner(&self, slot: u16) -> Option<Arc<Node>> {
        let routes = lock(&self.routes);
        Some(Arc::clone(&routes.primaries[(*routes.owners.get(usize::from(slot))?)?]))
    }

    pub(super) fn is_any_up(&self) -> bool {
        lock(&self.routes).primaries.iter().any(|node| !node.is_down())
    }

    /// Learns the slot map from the first node that answers.
    pub(super) fn discover(&self) -> Result<(), RemoteError> {
        let mut outcome = Ok(());
        for node in self.known() {
            match ask(&node) {
                Ok(slot_map) => {
                    let alone = || vec![(0..=NUM_SLOTS - 1, vec![node.address.clone()])];
                    self.adopt(slot_map.unwrap_or_else(alone));
                    return Ok(());
                }
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        outcome
    }

    /// The node that a server has referred us to for a slot, for good if it `has_moved`.
    pub(super) fn redirect(&self, slot: u16, address: Address, has_moved: bool) -> Arc<Node> {
        let routes = &mut *lock(&self.routes);
        let node = self.node(routes, address);
        // A node that is importing its first slot is listed too, to keep its connections.
        let index = place(&mut routes.primaries, &node);
        if let Some(owner) = routes.owners.get_mut(usize::from(slot)).filter(|_| has_moved) {
            *owner = Some(index);
        }
        node
    }

    /// Has the slot map read again soon, and again until every slot is served.
    pub(super) fn watch(self: &Arc<Self>) {
        let mut is_watched = lock(&self.is_watched);
        if !*is_watched {
            let servers = Arc::downgrade(self);
            let builder = thread::Builder::new().name("infermem remote watch".into());
            // Without a thread, the next call that passes over a node tries again.
            match builder.spawn(move || watch(&servers)) {
                Ok(_) => *is_watched = true,
                Err(error) => tracing::warn!(%error, "cannot start watching the remote tier"),
            }
        }
    }

    fn review(&self) {
        let (down, up): (Vec<_>, Vec<_>) = self.known().into_iter().partition(|n| n.is_down());
        let try_asking = |node: &Arc<Node>| {
            ask(node).inspect_err(|error| tracing::debug!(%error, "cannot read the slot map")).ok()
        };
        // A user who may not ask for the slot map learns it from redirections alone.
        if let Some(Some(slot_map)) = up.iter().find_map(try_asking) {
            self.adopt(slot_map);
        }
        let primaries = lock(&self.routes).primaries.clone();
        for node in down.iter().filter(|node| primaries.iter().any(|p| Arc::ptr_eq(p, node))) {
            try_asking(node);
        }
    }

    fn is_partly_served(&self) -> bool {
        let routes = lock(&self.routes);
        let num_down = routes.primaries.iter().filter(|node| node.is_down()).count();
        num_down < routes.primaries.len() && (num_down > 0 || routes.owners.contains(&None))
    }

    /// Every node once, with those that are down last.
    fn known(&self) -> Vec<Arc<Node>> {
        let (routes, mut known) = (lock(&self.routes), Vec::new());
        for node in routes.primaries.iter().chain(&routes.replicas).chain(&self.seeds) {
            place(&mut known, node);
        }
        known.sort_by_cached_key(|node| node.is_down());
        known
    }

    fn node(&self, routes: &Routes, address: Address) -> Arc<Node> {
        let mut known = routes.primaries.iter().chain(&routes.replicas).chain(&self.seeds);
        let node = known.find(|node| node.address == address).cloned();
        node.unwrap_or_else(|| Node::new(address, &self.dialer))
    }

    fn adopt(&self, slot_map: SlotMap) {
        let old = &mut *lock(&self.routes);
        let mut new = Routes { owners: vec![None; NUM_SLOTS.into()], ..Routes::default() };
        for (slots, addresses) in slot_map {
            let mut nodes = addresses.into_iter().map(|address| self.node(old, address));
            let owner = nodes.next().map(|node| place(&mut new.primaries, &node));
            slots.for_each(|slot| new.owners[usize::from(slot)] = owner);
            nodes.for_each(|node| _ = place(&mut new.replicas, &node));
        }
        if new.owners != old.owners {
            tracing::debug!(
                num_primaries = new.primaries.len(),
                "the remote tier has a new layout"
            );
        }
        *old = new;
    }
}

/// The index of the node with this one's address, which is added if there is none.
fn place(nodes: &mut Vec<Arc<Node>>, node: &Arc<Node>) -> usize {
    nodes.iter().position(|other| other.address == node.address).unwrap_or_else(|| {
        nodes.push(Arc::clone(node));
        nodes.len() - 1
    })
}

fn watch(servers: &Weak<Servers>) {
    loop {
        thread::sleep(WATCH_INTERVAL);
        let Some(servers) = servers.upgrade() else { return };
        servers.review();
        let mut is_watched = lock(&servers.is_watched);
        *is_watched = servers.is_partly_served();
        if !*is_watched {
            return;
        }
    }
}

/// The slot map as `node` sees it, if it is in a cluster and will say. Notes whether it is up.
fn ask(node: &Arc<Node>) -> Result<Option<SlotMap>, RemoteError> {
    let ask = || {
        let mut pipeline = Pipeline::open(node)?;
        pipeline.command(["CLUSTER", "SLOTS"]);
        pipeline.send();
        let slot_map = match pipeline.reply()? {
            Value::ServerError(_) => None,
            reply => Some(
                parse_slot_map(&reply, &node.address)
                    .ok_or_else(|| RemoteError::Protocol { address: node.address.to_string() })?,
            ),
        };
        pipeline.finish();
        Ok(slot_map)
    };
    ask().inspect(|_| node.mark_up()).inspect_err(|error| node.mark_down(error))
}

fn parse_slot_map(reply: &Value, source: &Address) -> Option<SlotMap> {
    let number = |value: &Value| match value {
        Value::Int(number) => u16::try_from(*number).ok(),
        _ => None,
    };
    let address = |node: &Value| match node.as_sequence()? {
        [Value::BulkString(host), port, ..] => {
            Some(source.neighbour(str::from_utf8(host).ok()?, number(port)?))
        }
        [Value::Nil, port, ..] => Some(source.neighbour("", number(port)?)),
        _ => None,
    };
    let range = |range: &Value| {
        let [first, last, nodes @ ..] = range.as_sequence()? else { return None };
        let slots = number(first)?..=number(last).filter(|&last| last < NUM_SLOTS)?;
        Some((slots, nodes.iter().map(address).collect::<Option<_>>()?))
    };
    reply.as_sequence()?.iter().map(range).collect()
}
