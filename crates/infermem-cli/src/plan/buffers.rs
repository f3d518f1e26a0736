//! The buffers that a table describes.

use std::{borrow::Cow, ops::Range};

use anyhow::{Context, Result, anyhow, ensure};
use infermem::graph::plan::Lifetime;

use crate::{
    input,
    size::{Bytes, parse_bytes, parse_count},
    table::{Row, Table},
};

/// The columns that a table must have.
pub const COLUMNS: [&str; 4] = ["id", "lower", "upper", "size"];
/// The largest size or alignment.
const MAX_BYTES: u64 = 1 << 42;

#[derive(Debug)]
pub struct Buffer<'a> {
    pub id: Cow<'a, str>,
    pub live: Range<u64>,
    pub size_bytes: u64,
    align_bytes: u64,
}

impl Buffer<'_> {
    pub fn lifetime(&self) -> Lifetime {
        Lifetime::new(self.live.clone(), self.size_bytes).with_align_bytes(self.align_bytes)
    }
}

/// One buffer for each row.
pub fn read(table: &Table) -> Result<Vec<Buffer<'_>>> {
    let mut columns = [0; COLUMNS.len()];
    for (column, name) in columns.iter_mut().zip(COLUMNS) {
        *column = table.column(name)?.with_context(|| format!("no `{name}` column"))?;
    }
    let alignment = table.column("alignment")?;
    let (last, others) =
        table.rows().split_last().with_context(|| format!("{} has no buffers", table.name()))?;
    let read = |row| buffer(row, columns, alignment).with_context(|| table.place_of(row));
    let mut buffers: Vec<_> = others.iter().map(read).collect::<Result<_>>()?;
    ensure!(
        !is_total(last, columns, &buffers),
        "{}: this row is the total of the others, not a buffer; remove it",
        table.place_of(last)
    );
    buffers.push(read(last)?);
    Ok(buffers)
}

fn buffer(row: &Row, columns: [usize; 4], alignment: Option<usize>) -> Result<Buffer<'_>> {
    let [id, lower, upper, size] = columns.map(|column| row.cell(column));
    let live = number("lower", &lower, parse_count)?..number("upper", &upper, parse_count)?;
    ensure!(
        !live.is_empty(),
        "`upper` ({}) must be above `lower` ({}): a buffer is live up to `upper`, but not at it",
        live.end,
        live.start
    );
    let size_bytes = number("size", &size, bounded_bytes)?;
    let align_bytes = match alignment.map(|column| row.cell(column)) {
        Some(text) if !text.is_empty() => number("alignment", &text, bounded_bytes)?,
        _ => 1,
    };
    ensure!(align_bytes.is_power_of_two(), "`alignment` must be a power of two, not {align_bytes}");
    Ok(Buffer { id, live, size_bytes, align_bytes })
}

fn number(name: &str, text: &str, parse: fn(&str) -> Result<u64, String>) -> Result<u64> {
    ensure!(!text.is_empty(), "`{name}` is empty");
    parse(text).map_err(|cause| anyhow!("`{name}` is {:?}: {cause}", input::brief(text, 40)))
}

fn bounded_bytes(text: &str) -> Result<u64, String> {
    let bytes = parse_bytes(text)?;
    if bytes <= MAX_BYTES { Ok(bytes) } else { Err(format!("the limit is {}", Bytes(MAX_BYTES))) }
}

/// Whether `row` is a spreadsheet's row of sums, which could pass for a huge buffer.
fn is_total(row: &Row, columns: [usize; 4], others: &[Buffer<'_>]) -> bool {
    let [id, _, upper, size] = columns.map(|column| row.cell(column).to_lowercase());
    let sum = |field: fn(&Buffer<'_>) -> u64| others.iter().map(field).fold(0, u64::saturating_add);
    (id.is_empty() || id.contains("total") || id == "sum")
        && parse_bytes(&size) == Ok(sum(|buffer| buffer.size_bytes))
        && (upper.is_empty() || parse_count(&upper) == Ok(sum(|buffer| buffer.live.end)))
}
