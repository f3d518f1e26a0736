//! CSV tables as people save them, read so that they can be written back.
//!
//! Cells stay bytes, so text in an encoding that we do not know comes out as it went in.

use std::{
    borrow::Cow,
    io::{self, Read, Write},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use csv::{ByteRecord, Terminator};

use crate::input;

const MAX_ROWS: usize = 1 << 20;
const MAX_COLUMNS: usize = 256;
/// How far down the header may be, under titles and the like.
const MAX_HEADER_ROW: usize = 100;
const SEPARATORS: [u8; 4] = *b",;\t|";
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(Debug)]
pub struct Table {
    name: String,
    text: Vec<u8>,
    separator: u8,
    header: Row,
    rows: Vec<Row>,
}

#[derive(Debug)]
pub struct Row {
    /// Where it starts in the text.
    start: usize,
    cells: ByteRecord,
}

impl Row {
    /// A cell, without the spaces around it.
    pub fn cell(&self, column: usize) -> Cow<'_, str> {
        String::from_utf8_lossy(self.cells.get(column).unwrap_or_default().trim_ascii())
    }

    /// Its cells up to the last that is not empty.
    fn num_filled(&self) -> usize {
        let is_filled = |cell: &[u8]| !cell.trim_ascii().is_empty();
        self.cells.iter().rposition(is_filled).map_or(0, |last| last + 1)
    }

    fn columns_named(&self, name: &str) -> impl Iterator<Item = usize> {
        // After a space, a quote is part of the cell.
        (0..self.cells.len()).filter(move |&column| {
            self.cell(column).trim_matches('"').trim().eq_ignore_ascii_case(name)
        })
    }
}

impl Table {
    /// Reads the table under the first row that names every one of `columns`.
    pub fn read(path: &Path, columns: &[&str]) -> Result<Self> {
        let (name, text) = (input::name_of(path), input::read_all(path)?);
        let start = if text.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
        let missing = |row: &Row| {
            Vec::from_iter(columns.iter().filter(|name| row.columns_named(name).next().is_none()))
        };
        let candidates = SEPARATORS.into_iter().flat_map(|separator| {
            let rows = rows(&text, start, separator).take(MAX_HEADER_ROW);
            rows.filter(|row| row.num_filled() > 0).map(move |row| (separator, row))
        });
        let (separator, header) = candidates
            .min_by_key(|(_, row)| (missing(row).len(), row.start))
            .with_context(|| format!("{name} is empty"))?;

        let mut table = Self { name, text, separator, header, rows: Vec::new() };
        let place = table.place_of(&table.header);
        if let Some(column) = missing(&table.header).first() {
            bail!("{place}: no `{column}` column; the header must name {}", columns.join(", "));
        }
        ensure!(table.header.cells.len() <= MAX_COLUMNS, "{place}: over {MAX_COLUMNS} columns");
        table.rows = table.read_rows()?;
        Ok(table)
    }

    fn read_rows(&self) -> Result<Vec<Row>> {
        let expected = self.header.num_filled();
        let mut kept = Vec::new();
        let mut rows = rows(&self.text, self.header.start, self.separator).peekable();
        while let Some(row) = rows.next() {
            let (place, num_filled) = (|| self.place_of(&row), row.num_filled());
            if num_filled == 0 {
                continue;
            }
            ensure!(rows.peek().is_some(), "{}: a quote is never closed", place());
            ensure!(
                row.cells.len() >= expected && num_filled <= self.header.cells.len(),
                "{}: the header has {expected} cells, but this row has {}",
                place(),
                row.cells.len()
            );
            ensure!(kept.len() < MAX_ROWS, "{}: more than {MAX_ROWS} rows", place());
            if row.start != self.header.start {
                kept.push(row);
            }
        }
        Ok(kept)
    }

    /// What to call the file in a message.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The rows under the header that are not blank.
    pub fn rows(&self) -> &[Row] {
        &self.rows
    }

    /// The column called `name`, in any case.
    pub fn column(&self, name: &str) -> Result<Option<usize>> {
        let mut columns = self.header.columns_named(name);
        let first = columns.next();
        ensure!(columns.next().is_none(), "{}: two `{name}` columns", self.place_of(&self.header));
        Ok(first)
    }

    /// The file and the line, for a message. The `csv` crate's count misses blank lines and CR.
    pub fn place_of(&self, row: &Row) -> String {
        let ends_line = |&at: &usize| match self.text[at] {
            b'\r' => self.text.get(at + 1) != Some(&b'\n'),
            byte => byte == b'\n',
        };
        format!("{}, line {}", self.name, 1 + (0..row.start).filter(ends_line).count())
    }

    /// Writes the table as it was read, titles and all, with a value for each row in the column
    /// called `name`. If there is none, it is added last.
    pub fn write_with(&self, name: &str, values: &[u64], out: &mut dyn Write) -> io::Result<()> {
        let (titles, table) = self.text.split_at(self.header.start);
        out.write_all(titles)?;
        let is_crlf = table.iter().find(|byte| is_line_end(byte)) == Some(&b'\r');
        let mut writer = csv::WriterBuilder::new()
            .delimiter(self.separator)
            .terminator(if is_crlf { Terminator::CRLF } else { Terminator::Any(b'\n') })
            .from_writer(out);

        let width = self.header.cells.len();
        let target = self.header.columns_named(name).next().unwrap_or(width);
        let mut write = |row: &Row, value: &str| {
            let cells = (0..width.max(target + 1)).map(|column| {
                if column == target {
                    value.as_bytes()
                } else {
                    row.cells.get(column).unwrap_or(b"")
                }
            });
            // The crate's own conversion would hide a closed pipe.
            writer.write_record(cells).map_err(|error| match error.into_kind() {
                csv::ErrorKind::Io(error) => error,
                other => io::Error::other(format!("{other:?}")),
            })
        };
        write(&self.header, name)?;
        self.rows.iter().zip(values).try_for_each(|(row, value)| write(row, &value.to_string()))?;
        writer.flush()
    }
}

/// The rows from `start` on, and then a blank one, unless an open quote has swallowed it.
fn rows(text: &[u8], start: usize, separator: u8) -> impl Iterator<Item = Row> {
    csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(separator)
        .from_reader(text[start..].chain(&b"\n \n"[..]))
        .into_byte_records()
        // Bytes in memory, in rows of any length, leave nothing that can fail.
        .map_while(Result::ok)
        .map(move |cells| {
            let after_last = start + cells.position().map_or(0, |at| at.byte() as usize);
            let gap = text.iter().skip(after_last).take_while(|byte| is_line_end(byte));
            Row { start: after_last + gap.count(), cells }
        })
}

fn is_line_end(byte: &u8) -> bool {
    matches!(byte, b'\r' | b'\n')
}
