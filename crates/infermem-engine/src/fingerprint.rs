//! A digest of everything that K and V depend on, apart from the tokens and the cache's layout.

use std::env::consts::ARCH;

use hex_literal::hex;
use pulp::Arch;
use rayon::prelude::*;
use sha2::{Digest, Sha256};

use crate::checkpoint::Checkpoint;
use crate::config::{Config, Heads};
use crate::kernels::{self, Paged};

/// Tensors are hashed in pieces of this size, on every thread.
const PIECE_BYTES: usize = 1 << 20;

/// The CPU's arithmetic. Nobody can forget to raise a version that is the source itself, but an edit
/// that changes no result still turns every stored block into a miss.
const CPU_SOURCES: [&str; 5] = [
    include_str!("kernels/attention.rs"),
    include_str!("kernels/matmul.rs"),
    include_str!("kernels/mod.rs"),
    include_str!("kernels/rows.rs"),
    include_str!("kernels/vector.rs"),
];

/// The versions of the forward pass, the operators' arguments and the weights' layout. They are the
/// digests of that code in release 0.1.0, so that its stored blocks still hit. Replace one when a
/// change there alters any bit of K or V.
const WIRING: [[u8; 32]; 3] = [
    hex!("a5308bb80461cfef5c24c1836c13be5705b8e33f220b3cb1fa1f939f28abc5dd"),
    hex!("aaff2e47c8fcce954f330574a97a5db34a008093cb9b6a3741192f3f0d078273"),
    hex!("d94272b112f50b4e26c50c4c610a96d71c3ba3c3ba00e9e03ca2260672d5b974"),
];

/// It reads every weight, since names, sizes and dates can all stay the same when a value changes.
/// The model's folder, and how its tensors are divided among files, make no difference.
pub fn fingerprint(checkpoint: &Checkpoint, config: &Config, gpu: Option<&str>) -> [u8; 32] {
    let mut hasher = Sha256::new();
    // Any field that is added later counts too. Floats are printed exactly.
    hasher
        .update(Sha256::digest(format!("{:?}", Config { eos_ids: Vec::new(), ..config.clone() })));
    match gpu {
        None => {
            hasher.update(code_digests(&CPU_SOURCES));
            // The width of a vector settles the order of a sum.
            hasher.update(Sha256::digest(format!("{ARCH} {:?}", Arch::new())));
            hasher.update(Sha256::digest(bytemuck::cast_slice(&probe(config))));
        }
        // Models of GPU may differ in how they approximate an exponential.
        Some(name) => hasher.update(code_digests(&[include_str!("cuda/operators.ptx"), name])),
    }

    let pieces =
        Vec::from_iter(checkpoint.tensors().flat_map(|(name, bytes)| {
            [name.as_bytes()].into_iter().chain(bytes.chunks(PIECE_BYTES))
        }));
    let digests: Vec<_> = pieces.par_iter().map(Sha256::digest).collect();
    digests.iter().for_each(|digest| hasher.update(digest));
    hasher.finalize().into()
}

/// The digests of the wiring and of `kernels`, end to end, in the order that the release had.
fn code_digests(kernels: &[&str]) -> Vec<u8> {
    let [forward, operators, weights] = WIRING;
    let kernels = kernels.iter().flat_map(Sha256::digest);
    forward.into_iter().chain(kernels).chain(operators).chain(weights).collect()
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
        for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../src/kernels")).unwrap() {
            let path = file.unwrap().path();
            let source = fs::read_to_string(&path).unwrap();
            assert!(super::CPU_SOURCES.contains(&&*source), "{} is left out", path.display());
        }
    }
}
