//! Undoing the side effects of extra runs, and comparing a replay with eager execution.

use infermem_device::{BoxError, Buffer, Stream};

use super::graph::Graph;
use super::{Error, Pass, Result};

/// Gives the bytes of so many rows of an output.
pub(super) type Reader<T> = Box<dyn Fn(&T, usize) -> Result<Vec<u8>, BoxError> + Send + Sync>;

/// Runs `work`, and then puts back what `buffers` held, even after an error or a panic.
pub(super) fn preserving<R>(
    stream: &Stream,
    buffers: &[Buffer],
    work: impl FnOnce() -> Result<R>,
) -> Result<R> {
    let mut undo = Undo { stream, buffers, contents: read_all(stream, buffers)? };
    let outcome = work();
    let restored = undo.restore();
    outcome.and_then(|value| restored.map(|()| value))
}

fn read_all(stream: &Stream, buffers: &[Buffer]) -> Result<Vec<Vec<u8>>> {
    buffers.iter().map(|buffer| Ok(buffer.typed()?.to_vec(stream)?)).collect()
}

/// What some buffers held at one moment, until it is restored.
struct Undo<'a> {
    stream: &'a Stream,
    buffers: &'a [Buffer],
    contents: Vec<Vec<u8>>,
}

impl Undo<'_> {
    fn restore(&mut self) -> Result<()> {
        let mut pairs = self.buffers.iter().zip(self.contents.drain(..));
        Ok(pairs.try_for_each(|(dst, src)| self.stream.upload(&src, dst))?)
    }
}

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.restore() {
            tracing::warn!(%error, "state could not be restored after a panic in a forward pass");
        }
    }
}

/// Runs `forward` and then `graph`, each from the same `state`, and compares what they leave.
///
/// Both run all of the bucket's rows: with fewer, a library may pick kernels that round otherwise.
pub(super) fn replay_checked<T: Send + Sync + 'static>(
    graph: &mut Graph<T>,
    (stream, state): (&Stream, &[Buffer]),
    read: impl Fn(&T) -> Result<Vec<u8>>,
    forward: impl FnOnce(&mut Pass) -> Result<T, BoxError>,
) -> Result<()> {
    let num_rows = graph.num_rows;
    let (eager_output, eager_state) = preserving(stream, state, || {
        let (output, _pass) = Pass::run(num_rows, forward)?;
        stream.synchronize()?;
        Ok((read(&output)?, read_all(stream, state)?))
    })?;
    graph.launch(stream)?;

    let compare = |eager: &[u8], replayed: &[u8], buffer: Option<&Buffer>| {
        if eager == replayed {
            return Ok(());
        }
        let offset_bytes = eager.iter().zip(replayed).take_while(|(a, b)| a == b).count();
        let state = buffer.map(|buffer| buffer.label().into());
        Err(Error::Mismatch { num_rows, state, offset_bytes })
    };
    stream.synchronize()?;
    compare(&eager_output, &read(&graph.kept.output)?, None)?;
    let pairs = eager_state.iter().zip(read_all(stream, state)?);
    pairs
        .zip(state)
        .try_for_each(|((eager, replayed), buffer)| compare(eager, &replayed, Some(buffer)))
}
