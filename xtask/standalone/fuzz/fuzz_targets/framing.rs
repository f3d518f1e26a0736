//! Any stream reads the same however it is cut up, and what it held is written back byte for byte.

#![no_main]

use std::io::{self, Read, Write};

use infermem_wire::{Bytes, FrameReader, FrameWriter, Limits};

/// Fails or moves a few bytes at a time, in a pattern that follows from where it starts.
struct Choppy<S> {
    inner: S,
    turn: usize,
}

impl<S> Choppy<S> {
    fn allowance(&mut self, len: usize) -> io::Result<usize> {
        self.turn += 1;
        match self.turn % 7 {
            0 => Err(io::ErrorKind::Interrupted.into()),
            3 => Err(io::ErrorKind::WouldBlock.into()),
            _ => Ok(len.min(1 << (self.turn % 11))),
        }
    }
}

impl Read for Choppy<&[u8]> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = self.allowance(out.len())?;
        self.inner.read(&mut out[..len])
    }
}

impl Write for Choppy<Vec<u8>> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let len = self.allowance(data.len())?;
        self.inner.write(&data[..len])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

libfuzzer_sys::fuzz_target!(|stream: &[u8]| {
    // With no limits, only the input stands between a declared length and the allocator.
    let mut unlimited = Limits::default();
    unlimited.max_frames = usize::MAX;
    unlimited.max_header_bytes = usize::MAX;
    unlimited.max_message_bytes = u64::MAX;

    for limits in [Limits::default(), unlimited] {
        let outcome = read_all(stream, limits);
        assert_eq!(read_all(Choppy { inner: stream, turn: stream.len() }, limits), outcome);

        let (messages, error) = outcome;
        let sink = Choppy { inner: Vec::new(), turn: stream.len() };
        let mut writer = FrameWriter::new(sink).with_limits(limits);
        for frames in &messages {
            assert!(frames.iter().all(|frame| frame.as_ptr().addr().is_multiple_of(16)));
            let mut result = writer.write(frames);
            while let Err(error) = result {
                assert!(error.is_timeout(), "{error}");
                result = writer.flush();
            }
        }
        let written = writer.into_inner().inner;
        assert!(stream.starts_with(&written));
        match error {
            Some((offset, _)) => {
                assert!(written.len() < stream.len());
                assert!((written.len()..=stream.len()).contains(&offset));
            }
            None => assert_eq!(written.len(), stream.len()),
        }
    }
});

/// The whole messages, then the offset and the text of any error.
fn read_all(stream: impl Read, limits: Limits) -> (Vec<Vec<Bytes>>, Option<(usize, String)>) {
    let mut reader = FrameReader::new(stream).with_limits(limits);
    let (mut messages, mut last_error) = (Vec::new(), None);
    loop {
        match reader.read() {
            Err(error) if error.is_timeout() => {}
            Err(error) => {
                let error = (error.offset() as usize, error.to_string());
                if let Some(first) = last_error.replace(error.clone()) {
                    assert_eq!(first, error, "an error repeats");
                    return (messages, last_error);
                }
            }
            Ok(frames) => {
                assert_eq!(last_error, None, "nothing follows an error");
                let Some(frames) = frames else { return (messages, None) };
                messages.push(frames);
            }
        }
    }
}
