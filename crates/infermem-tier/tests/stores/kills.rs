//! A real process that writes to a real folder, and gets `SIGKILL`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use infermem_tier::conformance::Samples;
use infermem_tier::{DiskError, DiskStore, Result, Store};

const BUDGET_BYTES: u64 = 160_000;
const SIZES: [usize; 2] = [1500, 5000];
/// The budget has room for this many of any size, so the latest so many are never evicted.
const NUM_SAFE: usize = 20;
const VARIABLE: &str = "INFERMEM_TEST_DISK_WRITER";

/// Long runs of each size, so that files shrink and go as well.
fn samples(number: usize) -> Samples {
    Samples::new(SIZES[number / 70 % 2])
}

/// Writes numbered blocks, and says so. It ends if the parent does, as its output breaks.
fn write_for_ever(first: usize, dir: &str) -> Result<()> {
    let store = DiskStore::open(dir, BUDGET_BYTES)?;
    let say = |line: String| std::io::stdout().write_all(line.as_bytes()).unwrap();
    for number in first.. {
        say(format!("\nputting {number}\n"));
        samples(number).put(&store, [number])?;
        if number % 5 == 0 {
            store.flush()?;
            say(format!("flushed {number}\n"));
        }
    }
    Ok(())
}

#[test]
fn two_hundred_kills_serve_no_wrong_byte_and_lose_nothing_flushed() -> Result<()> {
    if let Ok(task) = std::env::var(VARIABLE) {
        let (first, dir) = task.split_once(' ').unwrap();
        return write_for_ever(first.parse().unwrap(), dir);
    }
    let (dir, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let (mut next, mut flushed, mut num_checked) = (0, BTreeSet::new(), 0);
    for _ in 0..200 {
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args(["two_hundred_kills", "--nocapture"])
            .env(VARIABLE, format!("{next} {}", dir.path().display()))
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut said = BufReader::new(child.stdout.take().unwrap()).lines().filter_map(|line| {
            let (verb, number) = line.as_ref().unwrap().split_once(' ')?;
            Some((verb.to_owned(), number.parse::<usize>().ok()?))
        });
        let mut last = BTreeMap::from_iter(said.by_ref().take(rng.usize(1..12)));
        let second = DiskStore::open(&dir, BUDGET_BYTES);
        // The child runs on meanwhile, so the kill falls anywhere within a call.
        let moment = Instant::now() + Duration::from_micros(rng.u64(..400));
        while Instant::now() < moment {}
        child.kill().unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(9));
        assert!(matches!(second, Err(DiskError::InUse { .. })), "{second:?}");
        last.extend(said);

        flushed.extend(last.get("flushed").into_iter().flat_map(|&last| next..=last));
        next = last["putting"] + 1;
        assert!(crate::disk::len_bytes(dir.path()) <= BUDGET_BYTES);
        let store = DiskStore::open(&dir, BUDGET_BYTES)?;
        let mut served = Vec::new();
        for size in SIZES {
            let keys = Samples::new(size).keys(next.saturating_sub(120)..next);
            let found = store.contains(&keys)?.into_iter().zip(next.saturating_sub(120)..);
            let claimed = Vec::from_iter(found.filter_map(|(has, number)| has.then_some(number)));
            assert_eq!(Samples::new(size).served(&store, claimed.clone())?, claimed);
            served.extend(claimed);
        }
        for number in flushed.range(next.saturating_sub(NUM_SAFE)..) {
            assert!(served.contains(number), "{number} of {next} is lost");
            num_checked += 1;
        }
    }
    assert!(num_checked > 500, "{num_checked}");
    Ok(())
}
