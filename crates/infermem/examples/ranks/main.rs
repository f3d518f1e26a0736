//! An engine with a process for each rank, and tiers in host memory, on disk and in Redis.
//!
//! ```sh
//! cargo run -p infermem --example ranks
//! cargo run -p infermem --example ranks --features redis -- --redis redis://127.0.0.1:6379
//! ```
//!
//! The [scheduler] decides and never sees a byte. Each [rank] owns its tensors and obeys. They share
//! only the [protocol]. This file serves the same prompts over and over, through a restart and a killed
//! rank, and fails if a byte is wrong, a tier serves nothing or a block leaks.

#![expect(clippy::print_stdout, reason = "a program, not a library")]

mod protocol;
mod rank;
mod scheduler;

use anyhow::{Result, ensure};
use infermem::tier::Medium::{self, Disk, Host, Remote};

use self::protocol::flag;
use self::scheduler::Scheduler;

/// The device and host memory hold about 4 of them each, the disk 16, and Redis all.
const NUM_PROMPTS: u32 = 32;

fn main() -> Result<()> {
    if let (Some(rank), Some(dir)) = (flag("--rank"), flag("--dir")) {
        return rank::run(rank.parse()?, dir.as_ref());
    }
    let dir = tempfile::tempdir()?;
    // Each round starts where the last ended, and so finds its prompts ever further down.
    let forwards =
        || (0..NUM_PROMPTS).map(|number| Vec::from_iter(1000 * number..=1000 * number + 256));
    let backwards = || forwards().rev();

    let mut scheduler = Scheduler::start(dir.path())?;
    scheduler.waiting.extend(forwards());
    serve(&mut scheduler, "cold", &[])?;
    scheduler.waiting.extend(backwards());
    serve(&mut scheduler, "warm", &[Host, Disk, Remote])?;
    scheduler.stop()?;

    let mut scheduler = Scheduler::start(dir.path())?;
    scheduler.waiting.extend(forwards());
    serve(&mut scheduler, "after a restart", &[Disk, Remote])?;

    scheduler.waiting.extend(backwards());
    while scheduler.waiting.len() > 22 || scheduler.kv.num_transfers() == 0 {
        ensure!(scheduler.is_busy(), "no transfer was ever under way");
        scheduler.step()?;
    }
    scheduler.ranks[1].process.kill()?;
    serve(&mut scheduler, "with rank 1 killed", &[Disk, Remote])?;
    scheduler.waiting.extend(forwards());
    serve(&mut scheduler, "with a new rank 1", &[Host, Disk, Remote])?;
    scheduler.stop()?;
    println!("Every byte was right, and no block leaked.");
    Ok(())
}

/// Serves the waiting prompts. Each of the `expected` tiers that the engine has must give it blocks.
fn serve(scheduler: &mut Scheduler, round: &str, expected: &[Medium]) -> Result<()> {
    let before = scheduler.kv.tier_stats();
    while scheduler.is_busy() {
        scheduler.step()?;
    }
    print!("Blocks loaded {round:18}");
    for (before, after) in before.iter().zip(scheduler.kv.tier_stats()) {
        let (medium, num_blocks) = (after.medium, after.loaded_blocks - before.loaded_blocks);
        print!("  {medium} {num_blocks:4}");
        ensure!(num_blocks > 0 || !expected.contains(&medium), "the {medium} tier served nothing");
    }
    println!();
    let num_held = scheduler.kv.block_counts().held;
    ensure!(num_held == 0, "{num_held} blocks leaked");
    Ok(())
}
