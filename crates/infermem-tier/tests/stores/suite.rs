//! The conformance suite finds the mistakes that it is for.

use std::panic::catch_unwind;

use infermem_tier::{Block, BlockPool, HostStore, Key, Medium, Result, Store, conformance};
use rstest::rstest;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mistake {
    SwapsAnswers,
    HidesEvictions,
    IgnoresClear,
    HidesHeldBlocks,
    FavoursEnds,
}

#[derive(Debug)]
struct Mistaken(HostStore, Mistake);

impl Store for Mistaken {
    fn medium(&self) -> Medium {
        Medium::Host
    }

    fn contains(&self, keys: &[Key]) -> Result<Vec<bool>> {
        if self.1 == Mistake::FavoursEnds {
            return keys.iter().map(|&key| Ok(self.0.contains(&[key])?[0])).collect();
        }
        self.0.contains(keys)
    }

    fn get(&self, keys: &[Key], pool: &BlockPool) -> Result<Vec<Option<Block>>> {
        let mut found = self.0.get(keys, pool)?;
        if self.1 == Mistake::SwapsAnswers {
            found.reverse();
        }
        Ok(found)
    }

    fn put(&self, blocks: &[(Key, Block)], evicted: &mut Vec<Key>) -> Result<()> {
        let hidden = &mut Vec::new();
        self.0.put(blocks, if self.1 == Mistake::HidesEvictions { hidden } else { evicted })
    }

    fn clear(&self) -> Result<()> {
        if self.1 == Mistake::IgnoresClear { Ok(()) } else { self.0.clear() }
    }

    fn resident_bytes(&self) -> usize {
        if self.1 == Mistake::HidesHeldBlocks { 0 } else { self.0.resident_bytes() }
    }
}

#[rstest]
#[case(Mistake::SwapsAnswers, "answers_come_in_the_order_of_the_keys")]
#[case(Mistake::HidesEvictions, "names_what_it_evicts")]
#[case(Mistake::IgnoresClear, "clearing_forgets")]
#[case(Mistake::HidesHeldBlocks, "blocks_are_copied_or_held")]
fn a_mistaken_store_fails_by_name(#[case] mistake: Mistake, #[case] check: &str) {
    let run = || conformance::run(|budget_bytes| Mistaken(HostStore::new(budget_bytes), mistake));
    let message = catch_unwind(run).unwrap_err().downcast::<String>().unwrap();
    assert!(message.contains(check), "{message}");
}

#[test]
fn a_store_that_loses_prompts_from_their_starts_fails_only_the_optional_checks() {
    let new_store = |budget_bytes| Mistaken(HostStore::new(budget_bytes), Mistake::FavoursEnds);
    conformance::run(new_store);
    let failure = catch_unwind(|| conformance::run_eviction_order(new_store)).unwrap_err();
    let message = failure.downcast::<String>().unwrap();
    assert!(message.contains("from_its_end") && message.contains("stay_prefixes"), "{message}");
}
