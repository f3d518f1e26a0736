//! Splits a log into its JSON objects, whether they are lines, indented, or the items of an array.
//!
//! Only one object is in memory at a time, which a JSON parser alone would not ensure for an array.

use std::{
    fs,
    io::{self, BufRead},
    path::{Path, PathBuf},
};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use serde::de::IgnoredAny;

use super::json::Object;
use crate::input;

/// One object may be a whole conversation, with the ids of every turn.
const MAX_RECORD_BYTES: usize = 256 << 20;
const MAX_DEPTH: usize = 128;

/// `path` itself, or the JSON files in that folder by name, and how many other entries it has.
pub fn files(path: &Path) -> Result<(Vec<PathBuf>, usize)> {
    if path == "-" || !path.is_dir() {
        return Ok((vec![path.to_owned()], 0));
    }
    let list =
        || fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>();
    let mut paths = list().with_context(|| format!("cannot read {}", path.display()))?;
    paths.retain(|path| !input::file_name_of(path).starts_with('.'));
    let num_entries = paths.len();
    // A rotated or gzipped log has more after its extension.
    let is_json = |name: String| name.contains(".json") || name.contains(".ndjson");
    paths.retain(|path| is_json(input::file_name_of(path).to_lowercase()) && !path.is_dir());
    ensure!(!paths.is_empty(), "the folder {} has no .json or .jsonl files", path.display());
    paths.sort();
    let num_others = num_entries - paths.len();
    Ok((paths, num_others))
}

/// Calls `each` with every object in a file. Errors name the file and the line where the object starts.
pub fn for_each(path: &Path, mut each: impl FnMut(&Object<'_>) -> Result<()>) -> Result<()> {
    let name = input::name_of(path);
    let reader = input::open(path).with_context(|| format!("cannot read {name}"))?;
    let mut splitter = Splitter { reader, line: 1, last_byte: 0, start_line: 1, item: None };
    let mut record = Vec::new();
    let mut read_all = || {
        while splitter.find_record()? {
            splitter.read_record(&mut record)?;
            let text = String::from_utf8_lossy(&record);
            each(&Object::parse(&text).map_err(|error| splitter.explain(&error, &text))?)?;
        }
        anyhow::Ok(())
    };
    read_all().with_context(|| {
        let item = splitter.item.filter(|&item| item > 0).map(|item| format!(", item {item}"));
        format!("{name}, line {}{}", splitter.start_line, item.unwrap_or_default())
    })
}

struct Splitter<R> {
    reader: R,
    line: u64,
    last_byte: u8,
    /// The line where the latest record starts.
    start_line: u64,
    /// Within an array, how many of its items have started.
    item: Option<u64>,
}

impl<R: BufRead> Splitter<R> {
    /// Goes to the brace that opens the next record, if there is one.
    fn find_record(&mut self) -> Result<bool> {
        loop {
            self.take_while(|byte| byte.is_ascii_whitespace() || byte == b',', |_| ())?;
            self.start_line = self.line;
            match (self.reader.fill_buf()?.first(), self.item) {
                (None, None) => return Ok(false),
                (None, Some(_)) => bail!("the file ends inside its array, so it may be cut off"),
                (Some(b'{'), item) => {
                    self.item = item.map(|item| item + 1);
                    return Ok(true);
                }
                (Some(b'['), None) => self.item = Some(0),
                (Some(b']'), Some(_)) => self.item = None,
                _ => {
                    self.skip_blanks()?;
                    continue;
                }
            }
            self.reader.consume(1);
            self.last_byte = 0;
        }
    }

    /// Skips Unicode's spaces, and the byte-order marks of files joined with `cat`. Refuses all else.
    fn skip_blanks(&mut self) -> Result<()> {
        let (mut text, mut len) = (Vec::new(), 0);
        let goes_on = |byte| {
            len += 1;
            len == 1 || (len < 200 && !b"{[\r\n".contains(&byte))
        };
        self.take_while(goes_on, |bytes| text.extend_from_slice(bytes))?;
        let text = String::from_utf8_lossy(&text);
        ensure!(
            text.chars().all(|c| c.is_whitespace() || c == '\u{feff}'),
            "expected a JSON object, not {:?}. {}",
            input::brief(&text, 40),
            super::forms::KNOWN
        );
        Ok(())
    }

    /// Reads up to the closing brace. A line that ends inside a string ends the record too, for the
    /// parser to refuse.
    fn read_record(&mut self, record: &mut Vec<u8>) -> Result<()> {
        let (mut len, mut depth) = (0, 0);
        let (mut in_string, mut is_escaped, mut has_ended) = (false, false, false);
        let goes_on = |byte| {
            if has_ended || len > MAX_RECORD_BYTES {
                return false;
            }
            len += 1;
            match byte {
                _ if is_escaped => is_escaped = false,
                b'"' => in_string = !in_string,
                b'\\' => is_escaped = in_string,
                b'\r' | b'\n' if in_string => return false,
                b'{' | b'[' | b'}' | b']' if !in_string => {
                    depth = if matches!(byte, b'{' | b'[') { depth + 1 } else { depth - 1 };
                    has_ended = depth == 0 || depth > MAX_DEPTH;
                }
                _ => {}
            }
            true
        };
        record.clear();
        self.take_while(goes_on, |bytes| record.extend_from_slice(bytes))?;
        if len > MAX_RECORD_BYTES || depth > MAX_DEPTH {
            // An object that lost its end takes in those after it, and that is the fault to name.
            if let Err(error) = serde_json::from_slice::<IgnoredAny>(record)
                && !error.is_eof()
            {
                return Err(self.explain(&error, &String::from_utf8_lossy(record)));
            }
            ensure!(depth <= MAX_DEPTH, "the object is nested more than {MAX_DEPTH} deep");
            bail!("the object is longer than {} MiB", MAX_RECORD_BYTES >> 20);
        }
        Ok(())
    }

    /// Passes bytes to `keep` until one fails `goes_on`, and counts lines that end in LF, CRLF or CR.
    fn take_while(
        &mut self,
        mut goes_on: impl FnMut(u8) -> bool,
        mut keep: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        loop {
            let buffer = self.reader.fill_buf()?;
            let end = buffer.iter().position(|&byte| !goes_on(byte));
            let taken = &buffer[..end.unwrap_or(buffer.len())];
            if taken.contains(&b'\n') || taken.contains(&b'\r') {
                for &byte in taken {
                    self.line +=
                        u64::from(byte == b'\r' || (byte == b'\n' && self.last_byte != b'\r'));
                    self.last_byte = byte;
                }
            }
            self.last_byte = taken.last().copied().unwrap_or(self.last_byte);
            keep(taken);
            let len = taken.len();
            self.reader.consume(len);
            if end.is_some() || len == 0 {
                return Ok(());
            }
        }
    }

    /// The parser's complaint, with its place in the file rather than in the record.
    fn explain(&self, error: &serde_json::Error, record: &str) -> Error {
        let message = error.to_string();
        let cause = message.rsplit_once(" at line ").map_or(&*message, |parts| parts.0);
        if !error.is_syntax() {
            return anyhow!("{cause}");
        }
        let (lines_down, column) = (error.line().saturating_sub(1), error.column());
        let line = record.split('\n').nth(lines_down).unwrap_or_default();
        let found = input::brief(line.get(column.saturating_sub(1)..).unwrap_or_default(), 12);
        match lines_down as u64 {
            0 => anyhow!("{cause} (column {column}), at {found:?}"),
            down => {
                anyhow!("{cause} (line {}, column {column}), at {found:?}", self.start_line + down)
            }
        }
    }
}
