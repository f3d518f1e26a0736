//! The checking mode: replay is compared with eager execution from the same bytes.

use std::collections::HashSet;

use infermem_device::Error::Unsupported;
use infermem_device::{Access, Buffer, Stream};

use super::GraphBatchExecutor;
use crate::{Error, GraphBackend, Launch, Result};

impl<B: GraphBackend> GraphBatchExecutor<B> {
    #[cold]
    pub(super) fn replay_and_check(&mut self) -> Result<()> {
        let no_stream = Error::Check(Unsupported { operation: "reading buffers with no stream" });
        let stream = self.backend.stream().ok_or(no_stream)?.clone();
        let mut seen = HashSet::new();
        let written: Vec<Buffer> = writes(self.launches())
            .filter(|(.., buffer)| seen.insert((buffer.address(), buffer.len_bytes())))
            .map(|(.., buffer)| buffer.clone())
            .collect();
        let read_all = || written.iter().map(|one| read(&stream, one)).collect::<Result<Vec<_>>>();

        let initial = read_all()?;
        for (index, launch) in self.record.launches().iter().enumerate() {
            let outcome = self.backend.exec_launch(index, launch);
            outcome.map_err(|cause| Error::Execute { launches: index..index + 1, cause })?;
        }
        let eager = read_all()?;
        for (buffer, bytes) in written.iter().zip(initial) {
            stream.upload(&bytes, buffer).map_err(Error::Check)?;
        }

        self.replay()?;
        for (buffer, eager) in written.iter().zip(eager) {
            let replayed = read(&stream, buffer)?;
            let offset = replayed.iter().zip(&eager).position(|(a, b)| a != b);
            if let Some(mismatch) = offset.and_then(|at| self.mismatch_at(buffer.address() + at)) {
                return Err(mismatch);
            }
        }
        Ok(())
    }

    /// Names the last launch that writes `address`.
    fn mismatch_at(&self, address: usize) -> Option<Error> {
        let covers = |(launch, position, buffer): (_, _, &Buffer)| {
            let offset_bytes = address.checked_sub(buffer.address())?;
            let mismatch = Error::Mismatch { launch, position, offset_bytes };
            (offset_bytes < buffer.len_bytes()).then_some(mismatch)
        };
        writes(self.launches()).filter_map(covers).last()
    }
}

/// Each written buffer, with its launch and position.
fn writes<K>(launches: &[Launch<K>]) -> impl Iterator<Item = (usize, usize, &Buffer)> {
    launches.iter().enumerate().flat_map(|(index, launch)| {
        launch.args().iter().enumerate().filter_map(move |(position, arg)| {
            let (buffer, access) = arg.as_buffer()?;
            (access == Access::Write).then_some((index, position, buffer))
        })
    })
}

fn read(stream: &Stream, buffer: &Buffer) -> Result<Vec<u8>> {
    buffer.typed().and_then(|bytes| bytes.to_vec(stream)).map_err(Error::Check)
}
