//! Benchmarks of the tiers, through `KvCache`. Run them with `cargo xtask bench tier`.

mod cluster;
mod disk;
mod host;
mod plain;
mod remote;
#[path = "../../../../../../crates/infermem/examples/gpu-tier-bench/rig.rs"]
mod rig;

use std::num::NonZero;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use infermem::Device;
use infermem::tier::Store;
use peers::{Report, medians};

use crate::rig::Rig;

/// As in Llama 3 8B.
const PIECE_BYTES: usize = 32 << 10;
const BLOCK_BYTES: usize = rig::PIECES_A_BLOCK * PIECE_BYTES;

/// A size of piece, and what the names of its comparisons end with.
#[derive(Clone, Copy)]
struct Pieces {
    len_bytes: usize,
    suffix: &'static str,
}

/// Llama 3 8B on one device, and one of its four shards.
const PIECES: [Pieces; 2] =
    [Pieces { len_bytes: PIECE_BYTES, suffix: "" }, Pieces { len_bytes: 8 << 10, suffix: "-8k" }];

#[derive(Parser)]
struct Args {
    /// Where the disk tier's temporary folders go
    dir: PathBuf,
    /// Run one part alone
    only: Option<Part>,
    /// How many times 2 MiB each sample moves
    #[arg(long, default_value = "256")]
    blocks: NonZero<usize>,
    /// How many samples each contestant gets
    #[arg(long, default_value = "7")]
    rounds: NonZero<usize>,
    /// Print a line of JSON for each comparison
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Host,
    Disk,
    Open,
    Remote,
    Cluster,
}

/// Gives the seconds of the part of its work that counts.
type Contestant<'a> = &'a mut dyn FnMut() -> Result<f64>;

impl Args {
    fn len_bytes(&self) -> usize {
        self.blocks.get() * BLOCK_BYTES
    }

    /// A cache whose one prompt is all the bytes of a sample.
    fn rig(&self, store: impl Store, pieces: Pieces) -> Result<Rig> {
        let num_blocks = self.len_bytes() / (rig::PIECES_A_BLOCK * pieces.len_bytes);
        Rig::new(&Device::host(), store, num_blocks, pieces.len_bytes)
    }

    fn report(&self) -> Report {
        Report { json: self.json }
    }

    /// The median seconds of each, after a turn that warms it up.
    fn race(&self, mut contestants: [Contestant<'_>; 2]) -> Result<[f64; 2]> {
        contestants.iter_mut().try_for_each(|contestant| contestant().map(drop))?;
        medians(self.rounds.get(), |&seconds| seconds, contestants)
    }

    /// Reports the rates of ours and of the peer, which each move all the blocks.
    fn compare(&self, name: &str, peer: &str, contestants: [Contestant<'_>; 2]) -> Result<()> {
        let rate = |seconds| self.len_bytes() as f64 / seconds / 1e9;
        let [ours, theirs] = self.race(contestants)?.map(rate);
        let detail = format!("{ours:.2} against {theirs:.2} GB/s, {} MiB", self.len_bytes() >> 20);
        self.report().ratio(name, peer, ours / theirs, &detail);
        Ok(())
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    let parts = args.only.map_or(Part::value_variants().to_vec(), |part| vec![part]);
    parts.into_iter().try_for_each(|part| match part {
        Part::Host => PIECES.into_iter().try_for_each(|pieces| host::rates(&args, pieces)),
        Part::Disk => PIECES.into_iter().try_for_each(|pieces| disk::rates(&args, pieces)),
        Part::Open => disk::opening(&args),
        Part::Remote => remote::rates(&args),
        Part::Cluster => cluster::compare(&args),
    })
}
