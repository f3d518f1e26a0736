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

/// Calls `each` with every line that is not blank. Errors name the file and the line.
///
/// `-` is standard input. The text may be gzipped, and may be UTF-8 or, after a byte-order mark,
/// UTF-16.
pub fn for_each_line(path: &Path, mut each: impl FnMut(&str) -> Result<()>) -> Result<()> {
    let name = name_of(path);
    let mut reader = open(path).with_context(|| format!("cannot read {name}"))?;
    let mut line = Vec::new();
    for number in 1u64.. {
        let mut read_one = || {
            line.clear();
            let len = read_line(&mut reader, &mut line)?;
            ensure!(
                len as u64 <= MAX_LINE_BYTES,
                "the line is longer than {} MiB",
                MAX_LINE_BYTES >> 20
            );
            let text = String::from_utf8_lossy(&line);
            // Files joined with `cat` have byte-order marks in the middle.
            let text = text.trim_start_matches('\u{feff}').trim_end();
            if !text.is_empty() {
                each(text)?;
            }
            Ok(len > 0)
        };
        if !read_one().with_context(|| format!("{name}, line {number}"))? {
            break;
        }
    }
    Ok(())
}

/// Appends a line that ends in LF, CRLF or CR, and gives its length. It stops past the limit.
fn read_line(reader: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<usize> {
    while line.len() as u64 <= MAX_LINE_BYTES {
        let buffer = reader.fill_buf()?;
        let end = buffer.iter().position(|byte| matches!(byte, b'\r' | b'\n'));
        let len = end.map_or(buffer.len(), |end| end + 1);
        line.extend_from_slice(&buffer[..len]);
        reader.consume(len);
        if end.is_some() || len == 0 {
            break;
        }
    }
    if line.ends_with(b"\r") && reader.fill_buf()?.starts_with(b"\n") {
        reader.consume(1);
    }
    Ok(line.len())
}

/// The whole of a file that [`for_each_line`] could read. Only UTF-16 is converted.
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

fn open(path: &Path) -> io::Result<impl BufRead> {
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
