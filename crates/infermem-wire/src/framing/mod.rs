//! Messages over a byte stream: a prefix, the length of each frame, then the frames.
//!
//! `docs/formats.md` specifies the format.

mod error;
mod incoming;
mod reader;
mod writer;

pub use self::error::{FramingError, FramingErrorKind};
pub use self::reader::FrameReader;
pub use self::writer::FrameWriter;
use crate::Limits;
use crate::error::{Error, ErrorKind};
use crate::limits::Limit;

/// The last byte is the version of the format.
const MAGIC: [u8; 4] = *b"IMW1";
/// The magic and the number of frames.
const PREFIX_BYTES: usize = 8;
/// One entry of the table of lengths.
const LENGTH_BYTES: usize = 8;

fn check_count(limits: &Limits, num_frames: usize) -> Result<(), Error> {
    if num_frames == 0 {
        return Err(ErrorKind::NoFrames.into());
    }
    Limit::Frames.check(num_frames as u64, (limits.max_frames as u64).min(u32::MAX.into()))
}

fn check_lengths(limits: &Limits, mut lengths: impl Iterator<Item = u64>) -> Result<(), Error> {
    let header_bytes = lengths.next().unwrap_or(0);
    Limit::HeaderBytes.check(header_bytes, limits.max_header_bytes as u64)?;
    let message_bytes = lengths.fold(header_bytes, u64::saturating_add);
    Limit::MessageBytes.check(message_bytes, limits.max_message_bytes)
}
