//! Finds the longest prefix that each prompt shares with any earlier one.
//!
//! It is a radix tree whose nodes are never split. Each prompt is one node, with the ids that no
//! earlier prompt had, and hangs from the place in an earlier node where the two part. So an id is
//! stored once for each prefix that it follows, and it does not matter whether ids are chained hashes.

use std::{
    collections::{HashMap, hash_map::Entry},
    hash::{DefaultHasher, Hash, Hasher},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use super::request::{Prompt, Request};

/// The parent of a prompt that shares nothing.
const ROOT: u32 = u32::MAX;

#[derive(Debug, Default)]
pub struct PrefixTree {
    nodes: Vec<Node>,
    /// The nodes' own ids, one node after another.
    ids: Vec<u64>,
    /// The node that goes on from a parent, at a position in the prompt, with an id.
    children: HashMap<(u32, u32, u64), u32>,
}

#[derive(Debug)]
struct Node {
    parent: u32,
    num_shared: u32,
    own: Range<u32>,
}

/// All of a request but its prompt's ids.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub arrival: Duration,
    pub input_tokens: usize,
    pub output_tokens: usize,
    /// The same for all the prompts of a scope.
    pub tokens_per_id: usize,
}

impl PrefixTree {
    /// Adds a prompt, which can share only with those of the same `scope`.
    pub fn insert(&mut self, scope: u64, ids: &[u64]) {
        let (mut parent, mut num_shared) = (ROOT, 0);
        while let Some(&id) = ids.get(num_shared) {
            let id = if parent == ROOT { hash((scope, id)) } else { id };
            match self.children.entry((parent, num_shared as u32, id)) {
                Entry::Occupied(child) => parent = *child.get(),
                Entry::Vacant(child) => {
                    child.insert(self.nodes.len() as u32);
                    break;
                }
            }
            let own = &self.nodes[parent as usize].own;
            let pairs =
                self.ids[own.start as usize..own.end as usize].iter().zip(&ids[num_shared..]);
            num_shared += pairs.take_while(|(theirs, ours)| theirs == ours).count();
        }
        let start = self.ids.len() as u32;
        self.ids.extend(&ids[num_shared..]);
        let own = start..self.ids.len() as u32;
        self.nodes.push(Node { parent, num_shared: num_shared as u32, own });
    }

    /// The ids that are stored.
    pub fn num_ids(&self) -> usize {
        self.ids.len()
    }

    /// How many of its ids each prompt shares, in the order of insertion.
    pub fn num_shared(&self) -> impl Iterator<Item = usize> {
        self.nodes.iter().map(|node| node.num_shared as usize)
    }

    /// The requests in order of arrival, given their shapes in the order of insertion. Tokens past a
    /// prompt's last id are shared with no other prompt.
    pub fn into_requests(
        self,
        shapes: impl IntoIterator<Item = Shape, IntoIter: Clone>,
    ) -> Vec<Request> {
        let (Self { nodes, ids, children }, shapes) = (self, shapes.into_iter());
        drop((ids, children));
        let prompt = |(node, shape): (Node, Shape)| Prompt {
            parent: node.parent,
            shared_tokens: node.num_shared * shape.tokens_per_id as u32,
        };
        let prompts = Arc::new(Vec::from_iter(nodes.into_iter().zip(shapes.clone()).map(prompt)));
        let request = |(Shape { arrival, input_tokens, output_tokens, .. }, prompt)| Request {
            arrival,
            input_tokens,
            output_tokens,
            prompt,
            prompts: Arc::clone(&prompts),
        };
        let mut requests = Vec::from_iter(shapes.zip(0..).map(request));
        requests.sort_unstable_by_key(|request| (request.arrival, request.prompt));
        requests
    }
}

/// Reduces anything to an id.
pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::request_trace::shared_tokens;

    #[test]
    fn prompts_agree_exactly_as_far_as_their_ids_do() {
        const SIZE: usize = 3;
        let mut rng = fastrand::Rng::with_seed(1);
        let logged =
            Vec::from_iter((0..200).map(|_| {
                (rng.u64(..2), Vec::from_iter((0..rng.usize(1..9)).map(|_| rng.u64(..2))))
            }));
        let mut tree = PrefixTree::default();
        logged.iter().for_each(|(scope, ids)| tree.insert(*scope, ids));
        let num_ids = tree.num_ids();
        let mut requests = tree.into_requests(logged.iter().map(|(_, ids)| Shape {
            arrival: Duration::ZERO,
            input_tokens: SIZE * ids.len(),
            output_tokens: 0,
            tokens_per_id: SIZE,
        }));

        fn common<T: PartialEq>(a: &[T], b: &[T]) -> usize {
            a.iter().zip(b).take_while(|(a, b)| a == b).count()
        }
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for (request, (scope, ids)) in requests.iter().zip(&logged) {
            request.write_prompt(&mut ours);
            for (other, (other_scope, other_ids)) in requests.iter().zip(&logged) {
                other.write_prompt(&mut theirs);
                let expected = if scope == other_scope { SIZE * common(ids, other_ids) } else { 0 };
                assert_eq!(common(&ours, &theirs), expected, "{ids:?} {other_ids:?}");
            }
        }
        let prefixes: HashSet<_> = (logged.iter())
            .flat_map(|(scope, ids)| (1..=ids.len()).map(move |len| (scope, &ids[..len])))
            .collect();
        assert_eq!(num_ids, prefixes.len());

        // They may arrive in another order than the log's.
        rng.shuffle(&mut requests);
        for (index, shared) in shared_tokens(&requests).into_iter().enumerate() {
            requests[index].write_prompt(&mut ours);
            let earlier = requests[..index].iter().map(|other| {
                other.write_prompt(&mut theirs);
                common(&ours, &theirs)
            });
            assert_eq!(shared, earlier.max().unwrap_or(0));
        }
    }
}
