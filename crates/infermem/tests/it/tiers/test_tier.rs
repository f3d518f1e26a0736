//! A store of any kind, for one cache after another.

use std::sync::Arc;

use infermem::KvCacheBuilder;
use infermem::tier::{DiskStore, HostStore};
use tempfile::TempDir;

use super::store::TestStore;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A `HostStore` given by value. Each cache gets a new one.
    Host,
    SharedHost,
    /// It is opened for each cache, so the last must be gone.
    Disk,
    /// A [`TestStore`], which never evicts.
    Test,
}

pub enum TestTier {
    Host { budget_bytes: usize },
    SharedHost(Arc<HostStore>),
    Disk { dir: TempDir, budget_bytes: u64 },
    Test(Arc<TestStore>),
}

impl TestTier {
    /// With room for exactly this many blocks.
    pub fn new(kind: Kind, num_blocks: usize, block_bytes: usize) -> Self {
        let budget_bytes = num_blocks * block_bytes;
        match kind {
            Kind::Host => Self::Host { budget_bytes },
            Kind::SharedHost => Self::SharedHost(Arc::new(HostStore::new(budget_bytes))),
            Kind::Disk => {
                let table_bytes = num_blocks.div_ceil(63) * 4096;
                let budget_bytes = (budget_bytes + table_bytes) as u64;
                Self::Disk { dir: tempfile::tempdir().unwrap(), budget_bytes }
            }
            Kind::Test => Self::Test(TestStore::disk()),
        }
    }

    /// Makes it a cache's next tier.
    pub fn under(&self, builder: KvCacheBuilder) -> KvCacheBuilder {
        match self {
            Self::Host { budget_bytes } => builder.tier(HostStore::new(*budget_bytes)),
            Self::SharedHost(store) => builder.tier(store.clone()),
            Self::Disk { dir, budget_bytes } => {
                builder.tier(DiskStore::open(dir.path(), *budget_bytes).unwrap())
            }
            Self::Test(store) => builder.tier(store.clone()),
        }
    }
}
