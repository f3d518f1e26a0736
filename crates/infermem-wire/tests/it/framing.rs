//! Messages over streams that stall, stop short and lie.

use std::borrow::Cow;
use std::io::{self, IoSlice, Read, Seek, Write};

use fastrand::Rng;
use infermem_wire::{
    Bytes, Decoder, ErrorKind, FrameReader, FrameWriter, FramingError, FramingErrorKind, Limit,
    Limits, Tensor, Value,
};

use crate::allocation::allocated_bytes;
use crate::random::{bytes, value};
use crate::{counting, encode, limits_with};

/// Moves a few bytes at a time, and is often interrupted or not ready.
struct Choppy<S> {
    inner: S,
    rng: Rng,
}

impl<S> Choppy<S> {
    fn new(inner: S, seed: u64) -> Self {
        Self { inner, rng: Rng::with_seed(seed) }
    }

    fn allowance(&mut self) -> io::Result<usize> {
        match self.rng.u8(..8) {
            0 => Err(io::ErrorKind::Interrupted.into()),
            1 => Err(io::ErrorKind::WouldBlock.into()),
            2 => Err(io::ErrorKind::TimedOut.into()),
            3 => Ok(self.rng.usize(1..100_000)),
            _ => Ok(self.rng.usize(1..20)),
        }
    }
}

impl Read for Choppy<&[u8]> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = self.allowance()?.min(out.len());
        self.inner.read(&mut out[..len])
    }
}

impl Write for Choppy<Vec<u8>> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(data)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let (allowed, before) = (self.allowance()?, self.inner.len());
        for slice in slices {
            let left = allowed - (self.inner.len() - before);
            self.inner.extend_from_slice(&slice[..left.min(slice.len())]);
        }
        Ok(self.inner.len() - before)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.allowance().map(drop)
    }
}

/// A prefix and a table, as the format specifies them.
fn head(lengths: &[u64]) -> Vec<u8> {
    let mut head = [*b"IMW1", (lengths.len() as u32).to_le_bytes()].concat();
    head.extend(lengths.iter().flat_map(|len| len.to_le_bytes()));
    head
}

fn specified(frames: &[Bytes]) -> Vec<u8> {
    [head(&Vec::from_iter(frames.iter().map(|frame| frame.len() as u64))), frames.concat()].concat()
}

fn write_patiently(writer: &mut FrameWriter<impl Write>, frames: &[Bytes]) {
    let mut result = writer.write(frames);
    while let Err(error) = result {
        assert!(error.is_timeout(), "{error}");
        result = writer.flush();
    }
}

fn read_patiently(reader: &mut FrameReader<impl Read>) -> Option<Vec<Bytes>> {
    loop {
        match reader.read() {
            Ok(frames) => return frames,
            Err(error) => assert!(error.is_timeout(), "{error}"),
        }
    }
}

#[track_caller]
fn refusal(error: &FramingError) -> &ErrorKind {
    match error.kind() {
        FramingErrorKind::Refused(error) => error.kind(),
        other => panic!("{other}"),
    }
}

#[test]
fn random_values_and_views_cross_a_choppy_stream() {
    for seed in 0..100 {
        let rng = &mut Rng::with_seed(seed);
        let sent = [value(rng, 2), value(rng, 2), value(rng, 2)];
        let mut writer = FrameWriter::new(Choppy::new(Vec::new(), seed));
        sent.iter().for_each(|value| write_patiently(&mut writer, &encode(value)));
        let stream = writer.into_inner().inner;
        assert!(stream == sent.each_ref().map(|value| specified(&encode(value))).concat());

        let mut reader = FrameReader::new(Choppy::new(&stream[..], seed));
        for value in sent {
            let frames = read_patiently(&mut reader).unwrap();
            assert_eq!(Decoder::new().decode::<Value>(&frames).unwrap(), value, "seed {seed}");
        }
        assert_eq!(read_patiently(&mut reader), None);
    }
}

#[test]
fn frames_of_any_size_arrive_whole_and_aligned() {
    let rng = &mut Rng::with_seed(0);
    let lengths = [0, 1, 15, 16, 17, 0, 65_535, 65_536, 65_537, 1_000_003, 0];
    let sent = lengths.map(|len| bytes(rng, len));
    let mut writer = FrameWriter::new(Choppy::new(Vec::new(), 1));
    write_patiently(&mut writer, &sent);
    let stream = writer.into_inner().inner;
    let frames = read_patiently(&mut FrameReader::new(Choppy::new(&stream[..], 2))).unwrap();
    assert!(frames == sent);
    assert!(frames.iter().all(|frame| frame.as_ptr().addr().is_multiple_of(16)));
}

#[test]
fn a_typed_view_of_a_received_tensor_is_not_a_copy() {
    let stream = specified(&encode(&(Bytes::from_static(b"odd"), counting(&[100]))));
    let frames = FrameReader::new(&stream[..]).read().unwrap().unwrap();
    let (_, tensor): (Bytes, Tensor) = Decoder::new().decode(&frames).unwrap();
    assert!(matches!(tensor.values::<f32>().unwrap(), Cow::Borrowed([0.0, 1.0, ..])));
}

#[test]
fn frames_are_written_in_place_and_at_most_iov_max_at_a_time() {
    #[derive(Default)]
    struct Calls(Vec<Vec<*const u8>>);

    impl Write for Calls {
        fn write(&mut self, _: &[u8]) -> io::Result<usize> {
            panic!("the write is not vectored")
        }

        fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
            self.0.push(slices.iter().map(|slice| slice.as_ptr()).collect());
            Ok(slices.iter().map(|slice| slice.len()).sum())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    let frames = Vec::from_iter((0..2500u32).map(|i| Bytes::from(i.to_le_bytes().to_vec())));
    let mut calls = Calls::default();
    FrameWriter::new(&mut calls).write(&frames).unwrap();
    assert_eq!(Vec::from_iter(calls.0.iter().map(Vec::len)), [1024, 1024, 453]);
    assert!(calls.0.concat()[1..] == Vec::from_iter(frames.iter().map(|frame| frame.as_ptr())));

    let mut file = tempfile::tempfile().unwrap();
    FrameWriter::new(&file).write(&frames).unwrap();
    file.rewind().unwrap();
    assert!(FrameReader::new(file).read().unwrap().unwrap() == frames);
}

#[test]
fn every_truncation_is_an_error_and_the_rest_can_follow() {
    let messages = [encode(&[counting(&[64]), counting(&[70])]), encode("last")];
    let parts = messages.each_ref().map(|message| specified(message));
    let stream = parts.concat();
    for end in 0..stream.len() {
        let mut reader = FrameReader::new(&stream[..end]);
        let num_whole = usize::from(end >= parts[0].len());
        if num_whole == 1 {
            assert_eq!(reader.read().unwrap().unwrap(), *messages[0]);
        }
        if end == 0 || end == parts[0].len() {
            assert_eq!(reader.read().unwrap(), None);
        } else {
            let error = reader.read().unwrap_err();
            assert_eq!(error.offset(), end as u64);
            assert!(matches!(error.kind(), FramingErrorKind::Truncated { needed_bytes: 1.., .. }));
            assert_eq!(io::Error::from(error).kind(), io::ErrorKind::UnexpectedEof);
        }
        *reader.get_mut() = &stream[end..];
        assert_eq!(reader.read().unwrap().unwrap(), *messages[num_whole]);
    }
}

#[test]
fn bytes_that_are_no_message_are_refused_for_good() {
    let good = specified(&encode(&1));
    for (bad, expected) in [
        (
            b"GET\x1b/ HT",
            r#"at byte 17 of the stream: a message starts with "IMW1", not "GET\x1b""#,
        ),
        (b"IMW1\0\0\0\0", "at byte 21 of the stream: the message has no frames"),
    ] {
        let stream = [&good[..], bad, &good].concat();
        let mut reader = FrameReader::new(&stream[..]);
        assert!(reader.read().unwrap().is_some());
        assert_eq!(reader.read().unwrap_err().to_string(), expected);
        assert_eq!(reader.read().unwrap_err().to_string(), expected);
    }
}

#[test]
fn both_ends_refuse_a_message_past_a_limit_before_any_frame_moves() {
    let frames = [Bytes::from_static(b"abc"), Bytes::from_static(b"defg")];
    let stream = specified(&frames);
    let cases = [(Limit::Frames, 2, 4), (Limit::HeaderBytes, 3, 8), (Limit::MessageBytes, 7, 8)];
    for (limit, actual, offset) in cases {
        let ends = |max: u64| {
            let limits = limits_with(limit, max as usize);
            let reader = FrameReader::new(&stream[..]).with_limits(limits);
            (reader, FrameWriter::new(Vec::new()).with_limits(limits))
        };
        let (mut reader, mut writer) = ends(actual);
        assert_eq!(reader.read().unwrap().unwrap(), frames);
        writer.write(&frames).unwrap();

        let (mut reader, mut writer) = ends(actual - 1);
        let passed = (limit, actual - 1, actual);
        let error = reader.read().unwrap_err();
        assert_eq!((error.offset(), crate::exceeded(refusal(&error))), (offset, passed));
        assert!(reader.into_inner().ends_with(b"abcdefg"));
        assert_eq!(crate::exceeded(refusal(&writer.write(&frames).unwrap_err())), passed);
        assert_eq!(*refusal(&writer.write(&[]).unwrap_err()), ErrorKind::NoFrames);
        assert!(writer.into_inner().is_empty());
    }

    let wraps_to_zero = FrameReader::new(&head(&[1, u64::MAX])[..]).read().unwrap_err();
    assert!(matches!(refusal(&wraps_to_zero), ErrorKind::LimitExceeded { .. }));
}

#[test]
fn a_declared_length_gets_memory_only_as_its_bytes_arrive() {
    let mut limits = Limits::default();
    (limits.max_frames, limits.max_message_bytes) = (usize::MAX, u64::MAX);
    for head in [head(&[0, u64::MAX]), head(&[100 << 20]), b"IMW1\xff\xff\xff\xff".to_vec()] {
        for sent_bytes in [0, 1 << 20] {
            let stream = [head.clone(), vec![0; sent_bytes]].concat();
            let mut reader = FrameReader::new(&stream[..]).with_limits(limits);
            let (len_bytes, error) = allocated_bytes(|| reader.read().unwrap_err());
            assert!(matches!(error.kind(), FramingErrorKind::Truncated { .. }), "{error}");
            // This adds up every size that the buffer had as it doubled.
            assert!(len_bytes <= (65 << 10) + 4 * sent_bytes, "{len_bytes} bytes");
        }
    }
}

#[test]
fn a_half_written_message_is_finished_before_the_next_starts() {
    let (first, second) = (encode(&counting(&[64])), encode("second"));
    let (mut start, mut rest) = ([0; 30], [0; 1000]);
    let mut writer = FrameWriter::new(&mut start[..]);
    let error = writer.write(&first).unwrap_err();
    assert_eq!((error.offset(), error.is_timeout()), (30, false));
    assert_eq!(io::Error::from(error).kind(), io::ErrorKind::WriteZero);

    *writer.get_mut() = &mut rest[..];
    let error = writer.write(&second).unwrap_err();
    assert_kind!(error.kind(), FramingErrorKind::Unfinished { pending_bytes: 262, .. });
    writer.flush().unwrap();
    writer.write(&second).unwrap();
    let expected = [specified(&first), specified(&second)].concat();
    assert!([&start[..], &rest].concat().starts_with(&expected));
    assert!(first.into_buffer().is_ok(), "the writer still holds a frame");
}

#[test]
#[cfg(unix)]
fn one_thread_drives_both_ends_of_a_non_blocking_socket() {
    let (near, far) = std::os::unix::net::UnixStream::pair().unwrap();
    near.set_nonblocking(true).unwrap();
    far.set_nonblocking(true).unwrap();
    let (mut writer, mut reader) = (FrameWriter::new(near), FrameReader::new(far));
    // Far more than a socket's buffer holds.
    let sent = [Bytes::from_static(b"head"), bytes(&mut Rng::with_seed(0), 4 << 20)];
    let mut result = writer.write(&sent);
    assert!(result.is_err());
    while let Err(error) = result {
        assert!(error.is_timeout() && reader.read().unwrap_err().is_timeout());
        result = writer.flush();
    }
    drop(writer);
    assert!(reader.read().unwrap().unwrap() == sent);
    assert_eq!(reader.read().unwrap(), None);
}
