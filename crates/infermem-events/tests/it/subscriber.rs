//! A router's picture of one engine, which refuses any event that a router would trip on.

use std::collections::BTreeSet;

use infermem_events::{BlockHash, KvEvent};

/// A medium, a layer group and a hash.
pub type Name = (String, usize, BlockHash);

#[derive(Debug, Default)]
pub struct Subscriber {
    pub blocks: BTreeSet<Name>,
}

impl Subscriber {
    pub fn apply(&mut self, events: Vec<KvEvent>) {
        for event in events {
            match event {
                KvEvent::BlockStored(event) => {
                    let (medium, group) = (event.medium.unwrap(), event.group_idx.unwrap());
                    assert_eq!(event.token_ids.len(), event.block_size * event.block_hashes.len());
                    assert_eq!(event.extra_keys.unwrap().len(), event.block_hashes.len());
                    if medium == "GPU"
                        && event.kv_cache_spec_kind.unwrap() == "full_attention"
                        && let Some(parent) = event.parent_block_hash
                    {
                        assert!(self.blocks.contains(&(medium.clone(), group, parent)), "orphan");
                    }
                    for hash in event.block_hashes {
                        assert!(self.blocks.insert((medium.clone(), group, hash)), "stored twice");
                    }
                }
                KvEvent::BlockRemoved(event) => {
                    let (medium, group) = (event.medium.unwrap(), event.group_idx.unwrap());
                    for hash in event.block_hashes {
                        assert!(self.blocks.remove(&(medium.clone(), group, hash)), "not stored");
                    }
                }
                KvEvent::AllBlocksCleared => self.blocks.clear(),
                other => panic!("{other:?}"),
            }
        }
    }

    pub fn count(&self, medium: &str) -> usize {
        self.blocks.iter().filter(|name| name.0 == medium).count()
    }
}
