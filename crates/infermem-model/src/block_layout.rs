//! A [`Sharding`], as the tiers see it.

use std::{error::Error, ops::Range};

use crate::Sharding;
use crate::kv::Group;
use crate::kv::transfer::{BlockLayout, Resharding};

impl BlockLayout for Sharding {
    fn num_shards(&self) -> usize {
        self.num_shards
    }

    fn block_size(&self) -> usize {
        self.whole.block_size()
    }

    fn block_bytes(&self) -> usize {
        self.placement().bytes_per_block()
    }

    fn groups(&self) -> &[Group] {
        self.placement().groups()
    }

    fn describe(&self) -> Vec<(&'static str, String)> {
        self.whole.describe(self.num_shards)
    }

    fn unwritten(&self, group: usize, num_tokens: usize) -> Vec<Range<usize>> {
        Self::unwritten(self, group, num_tokens)
    }

    fn draft_depth(&self) -> usize {
        self.whole.draft_depth()
    }

    fn shard_of(&self) -> usize {
        self.whole.shard_of()
    }

    fn first_replica(&self, group: usize, shard: usize) -> usize {
        Self::first_replica(self, group, shard)
    }

    fn reshard_from(&self, num_shards: usize) -> Result<Resharding, Box<dyn Error + Send + Sync>> {
        let source = self.whole.sharding(num_shards)?;
        Ok(Resharding { pieces: self.pieces_from(&source)?, source: Box::new(source) })
    }
}
