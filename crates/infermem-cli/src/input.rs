//! Reading a user's text file, however it was saved.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

const MAX_LINE_BYTES: u64 = 16 << 20;
const MAX_FILE_BYTES: u64 = 128 << 20;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// The whole of a file, as [`open`] gives it.
pub fn read_all(path: &Path) -> Result<Vec<u8>> {
    let (name, mut text) = (name_of(path), Vec::new());
    let len = open(path)
        .and_then(|reader| reader.take(MAX_FILE_BYTES + 1).read_to_end(&mut text))
        .with_context(|| format!("cannot read {name}"))?;
    ensure!(len as u64 <= MAX_FILE_BYTES, "{name} is longer than {} MiB", MAX_FILE_BYTES >> 20);
    let mut lines = text.split(|byte| matches!(byte, b'\r' | b'\n'));
    ensure!(
        lines.all(|line| line.len() as u64 <= MAX_LINE_BYTES),
        "{name} has a line longer than {} MiB",
        MAX_LINE_BYTES >> 20
    );
    Ok(text)
}

/// A user's text, with an ellipsis for what is past `max_chars`.
pub fn brief(text: &str, max_chars: usize) -> String {
    let end = text.char_indices().nth(max_chars);
    end.map_or_else(|| text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}

/// What to call `path` in a message.
pub fn name_of(path: &Path) -> String {
    if path == "-" { "standard input".to_owned() } else { path.display().to_string() }
}

/// What to call `path` in a page or a drawing, which may be passed on: its folder is left out.
pub fn file_name_of(path: &Path) -> String {
    let name = path.file_name().filter(|_| path != "-");
    name.map_or_else(|| name_of(path), |name| name.to_string_lossy().into_owned())
}

/// A file's text. `-` is standard input, gzip is unpacked, and UTF-16 after a byte-order mark becomes
/// UTF-8. Other bytes pass unchecked.
pub fn open(path: &Path) -> io::Result<impl BufRead + use<>> {
    let mut raw: Box<dyn Read> =
        if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut start = Vec::new();
    raw.by_ref().take(GZIP_MAGIC.len() as u64).read_to_end(&mut start)?;
    let is_gzip = start == GZIP_MAGIC;
    let whole = BufReader::new(io::Cursor::new(start).chain(raw));
    let plain: Box<dyn Read> =
        if is_gzip { Box::new(MultiGzDecoder::new(whole)) } else { Box::new(whole) };
    Ok(BufReader::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).build(plain)))
}
