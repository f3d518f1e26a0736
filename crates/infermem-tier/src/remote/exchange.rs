//! Sends each key's commands to its server, all servers at once, and follows redirections.

use std::sync::Arc;

use redis::{ServerError, Value};

use super::node::Node;
use super::pipeline::{Failure, Pipeline, Reply};
use super::{RemoteError, Servers, format};
use crate::{BlockPool, Result};

/// Enough for a connection that had closed, a slot that has moved, and one that is moving again.
const MAX_ROUNDS: usize = 5;

/// The commands for one key.
struct Request {
    /// Its place among the names.
    index: usize,
    slot: u16,
    /// The node that is importing its slot, if the owner has said to ask there.
    importer: Option<Arc<Node>>,
}

struct Exchange<'a> {
    servers: &'a Arc<Servers>,
    /// Where the blocks among the replies go.
    pool: Option<&'a BlockPool>,
    /// For the next round.
    pending: Vec<Request>,
    /// Why some request was passed over.
    outage: Option<RemoteError>,
    refusal: Option<RemoteError>,
}

impl Servers {
    /// For each of `names`, `send` adds `N` commands that can safely be repeated, and `receive` gets
    /// their replies, in which the only error is that of a wrong type. Given a `pool`, a reply of the
    /// length of one of its blocks and a header comes in such a block.
    ///
    /// The names on a node that is down get no replies, and the result then has the cause. It is an
    /// error only if every node is down, or a command was refused.
    pub(super) fn exchange<const N: usize>(
        self: &Arc<Self>,
        names: &[String],
        pool: Option<&BlockPool>,
        send: impl Fn(usize, &mut Pipeline) -> Result<()>,
        mut receive: impl FnMut(usize, [Reply; N]) -> Result<()>,
    ) -> Result<Option<RemoteError>> {
        if !names.is_empty() && !self.is_any_up() {
            self.discover()?;
        }
        let request =
            |index: usize| Request { index, slot: format::slot(&names[index]), importer: None };
        let pending = (0..names.len()).map(request).collect();
        let mut exchange = Exchange { servers: self, pool, pending, outage: None, refusal: None };
        for _ in 0..MAX_ROUNDS {
            let mut sent = Vec::new();
            for (node, requests) in exchange.route() {
                match Pipeline::open(&node) {
                    Ok(pipeline) => sent.push((node, fill(pipeline, &requests, &send)?, requests)),
                    Err(error) => exchange.give_up(&node, error),
                }
            }
            for (node, pipeline, requests) in sent {
                exchange.drain(&node, pipeline, requests, &mut receive)?;
            }
        }
        exchange.conclude()
    }
}

fn fill(
    mut pipeline: Pipeline,
    requests: &[Request],
    send: impl Fn(usize, &mut Pipeline) -> Result<()>,
) -> Result<Pipeline> {
    for request in requests {
        pipeline.is_asking = request.importer.is_some();
        send(request.index, &mut pipeline)?;
    }
    pipeline.send();
    Ok(pipeline)
}

impl Exchange<'_> {
    /// Shares the pending requests out among the nodes that are up.
    fn route(&mut self) -> Vec<(Arc<Node>, Vec<Request>)> {
        let mut shares = Vec::<(Arc<Node>, Vec<Request>)>::new();
        for request in self.pending.drain(..) {
            let Some(node) = request.importer.clone().or_else(|| self.servers.owner(request.slot))
            else {
                self.outage.get_or_insert(RemoteError::Unserved { slot: request.slot });
                continue;
            };
            match shares.iter_mut().find(|(other, _)| Arc::ptr_eq(other, &node)) {
                Some((_, requests)) => requests.push(request),
                None => shares.push((node, vec![request])),
            }
        }
        shares.retain(|(node, _)| node.failure().map(|error| self.outage = Some(error)).is_none());
        shares
    }

    fn drain<const N: usize>(
        &mut self,
        node: &Node,
        mut pipeline: Pipeline,
        requests: Vec<Request>,
        receive: &mut impl FnMut(usize, [Reply; N]) -> Result<()>,
    ) -> Result<()> {
        let mut requests = requests.into_iter();
        while let Some(request) = requests.next() {
            pipeline.is_asking = request.importer.is_some();
            let mut replies = [const { Reply::Other(Value::Nil) }; N];
            let mut read = || match self.pool {
                Some(pool) => pipeline.reply_into(pool),
                None => pipeline.reply().map(Reply::Other).map_err(Failure::Server),
            };
            match replies.iter_mut().try_for_each(|reply| read().map(|new| *reply = new)) {
                Ok(()) => match replies.iter().find_map(as_error) {
                    None => receive(request.index, replies)?,
                    Some(error) => self.follow(node, request, error),
                },
                Err(Failure::Local(error)) => return Err(error),
                Err(Failure::Server(error @ RemoteError::Connection { .. }))
                    if pipeline.is_reused =>
                {
                    tracing::debug!(%error, "an idle connection had broken, so a new one goes on");
                    node.close_idle();
                    self.pending.extend([request].into_iter().chain(requests));
                    return Ok(());
                }
                Err(Failure::Server(error)) => {
                    self.give_up(node, error);
                    return Ok(());
                }
            }
        }
        pipeline.finish();
        Ok(())
    }

    /// Sends a request on to the node that `error` names, or else notes that it was refused.
    fn follow(&mut self, node: &Node, request: Request, error: &ServerError) {
        let address = error.details().and_then(|details| {
            let (host, port) = details.split_once(' ')?.1.rsplit_once(':')?;
            Some(node.address.neighbour(host, port.parse().ok()?))
        });
        match (error.code(), address) {
            ("MOVED", Some(address)) => {
                tracing::debug!(slot = request.slot, %address, "a slot has moved");
                self.servers.redirect(request.slot, address, true);
                // Slots seldom move alone.
                self.servers.watch();
                self.pending.push(Request { importer: None, ..request });
            }
            ("ASK", Some(address)) => {
                tracing::debug!(slot = request.slot, %address, "a slot is moving");
                let importer = Some(self.servers.redirect(request.slot, address, false));
                self.pending.push(Request { importer, ..request });
            }
            _ => {
                let refusal = || RemoteError::of_reply(error, node.address.to_string());
                self.refusal.get_or_insert_with(refusal);
            }
        }
    }

    fn give_up(&mut self, node: &Node, error: RemoteError) {
        node.mark_down(&error);
        self.outage = Some(error);
    }

    fn conclude(self) -> Result<Option<RemoteError>> {
        let astray =
            self.pending.first().map(|request| RemoteError::Unserved { slot: request.slot });
        match &self.outage {
            Some(outage) if !self.servers.is_any_up() => return Err(outage.clone().into()),
            Some(cause) => {
                tracing::debug!(%cause, "some blocks were passed over");
                self.servers.watch();
            }
            None => {}
        }
        self.refusal.or(astray).map_or(Ok(self.outage), |error| Err(error.into()))
    }
}

fn as_error(reply: &Reply) -> Option<&ServerError> {
    match reply {
        Reply::Other(Value::ServerError(error)) if error.code() != "WRONGTYPE" => Some(error),
        _ => None,
    }
}
