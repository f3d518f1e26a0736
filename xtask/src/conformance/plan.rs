//! The planner's arenas on public packing problems and on the buffers of real models.
//!
//! Each plan is checked from the file that the command wrote, by code that shares nothing with it.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, Result, ensure};

use super::{Checks, judged, require};
use crate::cargo::{Run, cargo, target};

const COLUMNS: [&str; 5] = ["id", "lower", "upper", "size", "offset"];

/// Files whose ratios of peak to lower bound are summed up in one figure.
struct Set {
    folder: &'static str,
    files: Vec<String>,
    figure: &'static str,
    summarize: fn(&[f64]) -> f64,
    /// The most that the figure may be, at each effort.
    limits: [(&'static str, f64); 2],
}

pub fn run(data: &Path, checks: &mut Checks) {
    let minimalloc = Set {
        folder: "minimalloc",
        files: ('A'..='K').map(|letter| format!("{letter}.1048576.csv")).collect(),
        figure: "geometric mean",
        summarize: |ratios| ratios.iter().product::<f64>().powf(1.0 / ratios.len() as f64),
        limits: [("fast", 1.30), ("best", 1.12)],
    };
    let models = Set {
        folder: "models",
        files: ["resnet50.csv", "pangu_2.6B.csv", "Y_1.csv"].map(String::from).into(),
        figure: "worst",
        summarize: |ratios| ratios.iter().copied().fold(0.0, f64::max),
        limits: [("fast", 1.035), ("best", 1.02)],
    };
    for set in [minimalloc, models] {
        for (effort, limit) in set.limits {
            check_set(data, &set, effort, limit, checks);
        }
    }
}

fn check_set(data: &Path, set: &Set, effort: &str, limit: f64, checks: &mut Checks) {
    let mut ratios = Vec::new();
    for file in &set.files {
        let planned = plan(data, &format!("allocations/{}/{file}", set.folder), effort);
        let outcome = planned.map(|(peak, bound)| {
            let ratio = peak as f64 / bound as f64;
            ratios.push(ratio);
            format!("{peak} bytes, {ratio:.4}× the lower bound")
        });
        checks.record(&format!("plan: {effort} is valid on {file}"), outcome);
    }
    let judge = || {
        ensure!(ratios.len() == set.files.len(), "some files have no valid plan");
        let figure = (set.summarize)(&ratios);
        let found = format!("{figure:.4}× the lower bound, where {limit} is allowed");
        judged(figure <= limit, found)
    };
    checks.record(&format!("plan: {effort} on {}, {}", set.folder, set.figure), judge());
}

/// The peak and the lower bound of a valid plan.
fn plan(data: &Path, file: &str, effort: &str) -> Result<(u64, u64)> {
    let input = require(data, file)?;
    fs::create_dir_all(target())?;
    let output = target().join(format!("plan-{}.csv", std::process::id()));
    let report = cargo("run --quiet --locked --release --package infermem-cli -- plan --json")
        .arg(&input)
        .args(["--effort", effort, "--out"])
        .arg(&output)
        .json()?;
    let written = fs::read_to_string(&output)?;
    fs::remove_file(output)?;

    let (peak, bound) = verify(&fs::read_to_string(input)?, &written)?;
    ensure!(
        report["peak_bytes"] == peak && report["lower_bound_bytes"] == bound,
        "the peak is {peak} and the lower bound {bound}, but the report is {report}"
    );
    Ok((peak, bound))
}

/// Checks that `written` is `input` with offsets that never overlap, and gives the peak and the
/// most bytes live at once.
fn verify(input: &str, written: &str) -> Result<(u64, u64)> {
    let before: Vec<(String, u64, u64, u64)> =
        reader(input, &COLUMNS[..4])?.deserialize().collect::<Result<_, _>>()?;
    let after: Vec<(String, u64, u64, u64, u64)> =
        reader(written, &COLUMNS)?.deserialize().collect::<Result<_, _>>()?;
    ensure!(before.len() == after.len(), "rows were lost or added");
    let mut events = Vec::new();
    for (before, (id, lower, upper, size, offset)) in before.iter().zip(after) {
        let after = (id, lower, upper, size);
        ensure!(*before == after, "{before:?} became {after:?}");
        let id = &before.0;
        let end = offset.checked_add(size).with_context(|| format!("`{id}` overflows"))?;
        if size > 0 {
            events.extend([(lower, true, offset, end, id), (upper, false, offset, end, id)]);
        }
    }
    // At one time, buffers end before others start.
    events.sort_unstable();

    let mut live = BTreeMap::new();
    let (mut live_bytes, mut peak, mut bound) = (0, 0, 0);
    for (_, is_start, offset, end, id) in events {
        if is_start {
            // Those that are live are disjoint, so only the last to start below `end` can reach in.
            if let Some((_, &(other_end, other))) = live.range(..end).next_back() {
                ensure!(other_end <= offset, "`{id}` overlaps `{other}`");
            }
            live.insert(offset, (end, id));
            live_bytes += end - offset;
            (peak, bound) = (peak.max(end), bound.max(live_bytes));
        } else {
            live.remove(&offset).with_context(|| format!("`{id}` is never live"))?;
            live_bytes -= end - offset;
        }
    }
    ensure!(bound > 0, "there are no buffers");
    Ok((peak, bound))
}

fn reader<'a>(text: &'a str, header: &[&str]) -> Result<csv::Reader<&'a [u8]>> {
    let mut reader = csv::Reader::from_reader(text.as_bytes());
    ensure!(reader.headers()? == header, "the header is not {}", header.join(","));
    Ok(reader)
}

#[cfg(test)]
mod tests {
    use super::verify;

    const INPUT: &str = "id,lower,upper,size\na,0,2,10\nb,1,3,5\nc,2,4,10\n";

    fn verdict(rows: &str) -> Result<(u64, u64), String> {
        verify(INPUT, &format!("id,lower,upper,size,offset\n{rows}")).map_err(|e| e.to_string())
    }

    #[test]
    fn a_valid_plan_gives_its_peak_and_lower_bound() {
        assert_eq!(verdict("a,0,2,10,0\nb,1,3,5,12\nc,2,4,10,0\n"), Ok((17, 15)));
    }

    #[test]
    fn overlaps_and_changed_rows_are_caught() {
        for (rows, cause) in [
            ("a,0,2,10,0\nb,1,3,5,9\nc,2,4,10,20\n", "overlaps"),
            ("a,0,2,10,0\nb,1,3,5,12\nc,2,4,10,10\n", "overlaps"),
            ("a,0,2,10,0\nb,1,3,4,10\nc,2,4,10,0\n", "became"),
            ("a,0,2,10,0\nb,1,3,5,10\n", "lost"),
        ] {
            assert!(verdict(rows).unwrap_err().contains(cause), "{rows}");
        }
    }
}
