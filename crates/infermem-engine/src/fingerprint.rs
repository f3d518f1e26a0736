//! A digest of everything that K and V depend on, apart from the tokens and the cache's layout.

use std::env::consts::ARCH;

use pulp::Arch;
use rayon::prelude::*;
use sha2::{Digest, Sha256};

use crate::checkpoint::Checkpoint;
use crate::config::{Config, Heads};
use crate::kernels::{self, Paged};

/// Tensors are hashed in pieces of this size, on every thread.
const PIECE_BYTES: usize = 1 << 20;

/// The code between the checkpoint and the cache. Nobody can forget to raise a version that is the
/// source itself, and an edit that changes no result costs only the stored hits.
const SOURCES: [&str; 8] = [
    include_str!("forward.rs"),
    include_str!("kernels/attention.rs"),
    include_str!("kernels/matmul.rs"),
    include_str!("kernels/mod.rs"),
    include_str!("kernels/rows.rs"),
    include_str!("kernels/vector.rs"),
    include_str!("operators.rs"),
    include_str!("weights.rs"),
];

/// It reads every weight, since names, sizes and dates can all stay the same when a value changes.
/// The model's folder, and how its tensors are divided among files, make no difference.
pub fn fingerprint(checkpoint: &Checkpoint, config: &Config) -> [u8; 32] {
    let mut hasher = Sha256::new();
    let mut add = |bytes: &[u8]| hasher.update(Sha256::digest(bytes));
    // Any field that is added later counts too. Floats are printed exactly.
    add(format!("{:?}", Config { eos_ids: Vec::new(), ..config.clone() }).as_bytes());
    SOURCES.iter().for_each(|source| add(source.as_bytes()));
    // The width of a vector settles the order of a sum.
    add(format!("{ARCH} {:?}", Arch::new()).as_bytes());
    add(bytemuck::cast_slice(&probe(config)));

    let pieces =
        Vec::from_iter(checkpoint.tensors().flat_map(|(name, bytes)| {
            [name.as_bytes()].into_iter().chain(bytes.chunks(PIECE_BYTES))
        }));
    let digests: Vec<_> = pieces.par_iter().map(Sha256::digest).collect();
    digests.iter().for_each(|digest| hasher.update(digest));
    hasher.finalize().into()
}

/// Sample results of the arithmetic that is not in our source: the system's sines and cosines, and
/// `pulp`'s sums.
fn probe(config: &Config) -> Vec<f32> {
    const LEN: usize = 1024;
    let heads = Heads { num_query: 1, num_kv: 1, ..config.heads };
    let mut qkv = Vec::from_iter((0..LEN * heads.qkv_size()).map(|i| (i % 13) as f32 / 7.0 - 1.0));
    let positions = Vec::from_iter((0..LEN).map(|i| (i * config.max_positions / LEN) as i64));
    kernels::rope(&mut qkv, &positions, &config.rope_frequencies, heads);

    let [mut keys, mut values] = [(); 2].map(|()| vec![0.0; LEN * heads.dim]);
    kernels::store_kv(&qkv, &Vec::from_iter(0..LEN as i64), &mut keys, &mut values, heads);
    let (keys, values, positions) = (&keys, &values, &[LEN as i64 - 1]);
    let (block_size, block_tables, cu_seqlens) = (LEN, &[0], &[0, 1]);
    let kv = Paged { keys, values, block_size, block_tables, cu_seqlens, positions };
    let mut attended = vec![0.0; heads.dim];
    kernels::attention(&qkv, kv, &mut attended, heads);
    [qkv, attended].concat()
}

#[cfg(test)]
mod tests {
    use std::fs;

    #[test]
    fn every_kernel_is_in_the_fingerprint() {
        for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/kernels")).unwrap() {
            let path = file.unwrap().path();
            let source = fs::read_to_string(&path).unwrap();
            assert!(super::SOURCES.contains(&&*source), "{} is left out", path.display());
        }
    }
}
