//! The copies to and from host memory, as a `KvCache` starts them, but with no bytes.

use std::collections::VecDeque;

use infermem::kv::{KvError, KvManager, Prompt, Sequence, transfer::Offload};

#[derive(Debug)]
pub(super) struct HostMemory {
    /// What each of the latest steps began, oldest first.
    copying: VecDeque<Option<Offload>>,
    copy_steps: usize,
}

impl HostMemory {
    /// There is none if the manager has no host blocks.
    pub(super) fn new(kv: &KvManager, copy_steps: usize) -> Option<Self> {
        (kv.host_stats().num_blocks > 0).then(|| Self { copying: VecDeque::new(), copy_steps })
    }

    /// Begins this step's copies, and ends those that have had their time.
    pub(super) fn step(&mut self, kv: &mut KvManager) -> Result<(), KvError> {
        let offload = kv.begin_offload(usize::MAX);
        self.run(kv, offload)
    }

    fn run(&mut self, kv: &mut KvManager, offload: Option<Offload>) -> Result<(), KvError> {
        self.copying.push_back(offload);
        if self.copying.len() > self.copy_steps
            && let Some(offload) = self.copying.pop_front().flatten()
        {
            kv.finish_offload(offload, |_| true)?;
        }
        Ok(())
    }

    /// Does what `poll_load` would for a new sequence: waits until host memory has what the sequence
    /// will evict, and lengthens its cached prefix by what host memory has of its prompt.
    pub(super) fn load(
        &mut self,
        kv: &mut KvManager,
        sequence: &Sequence,
        prompt: Prompt<'_>,
    ) -> Result<(), KvError> {
        let wanted = kv.expect_load(sequence, prompt)?;
        while kv.would_lose_blocks(sequence)? {
            let offload = kv.begin_offload_for(sequence, usize::MAX)?;
            if offload.is_none() && kv.num_transfers() == 0 {
                break;
            }
            self.run(kv, offload)?;
        }
        if let Some(wanted) = wanted {
            match kv.begin_load(&wanted, |_| false) {
                // No wait would make room for this load, so the prompt is computed instead.
                Err(KvError::StepTooLarge { .. }) => {}
                load => kv.finish_load(load?, |_| Some(0))?,
            }
        }
        kv.stop_loading(sequence).map(drop)
    }
}
