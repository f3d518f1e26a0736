//! The behaviour that every [`Store`] must have, as checks to call from a test.
//!
//! ```
//! use infermem_tier::{HostStore, conformance};
//!
//! conformance::run(HostStore::new);
//! ```

mod checks;

use std::panic::{AssertUnwindSafe, catch_unwind};

use infermem_device::Device;

use crate::{Block, BlockPool, Key, Namespace, Result, Store};

/// Runs the checks that every store must pass, each on a new store that `new_store` makes with the budget in bytes that it is
/// given. A store with no budget of its own may ignore that, if it has room for 16 MiB.
///
/// Each store must start empty. Stores on one server can do so by taking a key prefix each.
///
/// # Panics
///
/// If any check fails, with the name and the cause of each that did.
pub fn run<S: Store>(new_store: impl FnMut(usize) -> S) {
    run_all(checks::CHECKS, new_store);
}

/// As [`run`], but checks that a full store loses each prompt from its end, so that all it keeps
/// can be hit. These checks are optional, and only for a store that holds to its budget.
///
/// ```
/// infermem_tier::conformance::run_eviction_order(infermem_tier::HostStore::new);
/// ```
///
/// # Panics
///
/// If any check fails, with the name and the cause of each that did.
pub fn run_eviction_order<S: Store>(new_store: impl FnMut(usize) -> S) {
    run_all(checks::ORDER_CHECKS, new_store);
}

fn run_all<S: Store>(checks: &[checks::Check], mut new_store: impl FnMut(usize) -> S) {
    let mut failures = Vec::new();
    for (name, budget_bytes, check) in checks {
        let store = new_store(*budget_bytes);
        let outcome = catch_unwind(AssertUnwindSafe(|| check(&store)))
            .unwrap_or_else(|payload| Err(infermem_device::Error::from_panic(&*payload).into()));
        failures.extend(outcome.err().map(|error| format!("{name}: {error}")));
    }
    assert!(failures.is_empty(), "the store does not conform:\n{}", failures.join("\n"));
}

/// Numbered blocks of one size, whose bytes follow from their keys, for further tests of a store.
///
/// ```
/// use infermem_tier::{HostStore, conformance::Samples};
///
/// let (store, samples) = (HostStore::new(200), Samples::new(100));
/// assert_eq!(samples.put(&store, 0..3)?, [samples.key(0)]);
/// assert_eq!(samples.served(&store, 0..3)?, [1, 2]);
/// # Ok::<(), infermem_tier::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Samples {
    block_bytes: usize,
    namespace: Namespace,
}

impl Samples {
    /// Samples of different sizes share no key.
    pub fn new(block_bytes: usize) -> Self {
        Self { block_bytes, namespace: Namespace::new([&(block_bytes as u64).to_le_bytes()[..]]) }
    }

    /// The key of a block.
    pub fn key(&self, number: usize) -> Key {
        self.namespace.key(&[0; 32], number, 0)
    }

    /// The keys of these blocks.
    pub fn keys(&self, numbers: impl IntoIterator<Item = usize>) -> Vec<Key> {
        numbers.into_iter().map(|number| self.key(number)).collect()
    }

    /// The bytes of a block.
    pub fn bytes(&self, number: usize) -> Vec<u8> {
        // An odd period, so that bytes that are shifted by whole pages differ.
        let mut bytes = self.key(number).as_bytes()[..31].repeat(self.block_bytes.div_ceil(31));
        bytes.truncate(self.block_bytes);
        bytes
    }

    /// A new pool of blocks of this size, on the host.
    pub fn pool(&self, num_blocks: usize) -> Result<BlockPool> {
        BlockPool::new(&Device::host(), self.block_bytes, num_blocks.max(1))
    }

    /// These blocks, as [`Store::put`] takes them.
    pub fn blocks(&self, numbers: impl IntoIterator<Item = usize>) -> Result<Vec<(Key, Block)>> {
        let numbers = Vec::from_iter(numbers);
        let blocks = self.pool(numbers.len())?.take_many(numbers.len())?;
        let fill = |(number, block): (usize, Block)| {
            block.write(|bytes| bytes.copy_from_slice(&self.bytes(number)))?;
            Ok((self.key(number), block))
        };
        numbers.into_iter().zip(blocks).map(fill).collect()
    }

    /// Puts these blocks in one call, and gives the keys that the store said it evicted.
    pub fn put(
        &self,
        store: &dyn Store,
        numbers: impl IntoIterator<Item = usize>,
    ) -> Result<Vec<Key>> {
        let mut evicted = Vec::new();
        store.put(&self.blocks(numbers)?, &mut evicted).map(|()| evicted)
    }

    /// Stores these blocks as a cache does a prompt's: it puts them in batches from the first, and
    /// then tells of their use. Gives the keys that the store said it evicted.
    pub fn put_prompt(
        &self,
        store: &dyn Store,
        numbers: impl IntoIterator<Item = usize>,
    ) -> Result<Vec<Key>> {
        let (numbers, mut evicted) = (Vec::from_iter(numbers), Vec::new());
        for batch in numbers.chunks(16) {
            evicted.extend(self.put(store, batch.iter().copied())?);
        }
        store.contains(&self.keys(numbers)).map(|_| evicted)
    }

    /// Gets these blocks in one call, and gives the numbers of those that the store served.
    ///
    /// # Panics
    ///
    /// If it served a wrong byte, or did not give one answer for each key.
    pub fn served(
        &self,
        store: &dyn Store,
        numbers: impl IntoIterator<Item = usize>,
    ) -> Result<Vec<usize>> {
        let numbers = Vec::from_iter(numbers);
        let found = store.get(&self.keys(numbers.clone()), &self.pool(numbers.len())?)?;
        assert_eq!(found.len(), numbers.len(), "`get` gives one answer for each key");
        let mut served = Vec::new();
        for (number, block) in numbers.into_iter().zip(found) {
            let Some(block) = block else { continue };
            assert!(block.read(|bytes| bytes == self.bytes(number))?, "block {number} is wrong");
            served.push(number);
        }
        Ok(served)
    }
}
