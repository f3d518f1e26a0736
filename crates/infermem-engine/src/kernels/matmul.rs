//! Products of f32 activations with bf16 weights.
//!
//! A weight matrix is stored as panels of 64 outputs. For each input in turn, a panel has 32
//! words; word `j` holds the weight of output `j` in its low half and of output `j + 32` in its
//! high half. So a product reads memory front to back, widening is a shift or a mask, and each
//! output is one chain of multiply-adds in input order, whatever else is in the batch.

use std::array;

use infermem::dtype::bf16;
use ndarray::{ArrayViewMut2, Axis};
use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

const PANEL_OUTPUTS: usize = 64;
const PANEL_WORDS: usize = PANEL_OUTPUTS / 2;
/// Tokens whose sums stay in registers together.
const TILE_TOKENS: usize = 6;
/// Tokens in one thread's unit of work.
const TASK_TOKENS: usize = 16 * TILE_TOKENS;
/// How far ahead of its use a weight is asked for.
const PREFETCH_INPUTS: usize = 32;

/// Packs a matrix, given as one row of little-endian values for each output. The other functions
/// take the result as words.
pub fn pack(rows: &[&[[u8; 2]]], num_inputs: usize) -> Vec<bf16> {
    let mut packed = vec![bf16::ZERO; rows.len().next_multiple_of(PANEL_OUTPUTS) * num_inputs];
    let panels = packed.par_chunks_mut(PANEL_OUTPUTS * num_inputs);
    panels.zip(rows.par_chunks(PANEL_OUTPUTS)).for_each(|(panel, rows)| {
        for (output, row) in rows.iter().enumerate() {
            let place = output % PANEL_WORDS * 2 + output / PANEL_WORDS;
            for (weights, &weight) in panel.chunks_exact_mut(PANEL_OUTPUTS).zip(*row) {
                weights[place] = bf16::from_le_bytes(weight);
            }
        }
    });
    packed
}

/// Widens the weights of one output into `row`: an embedding lookup.
pub fn unpack_row(packed: &[u32], output: usize, row: &mut [f32]) {
    let panel = &packed[output / PANEL_OUTPUTS * PANEL_WORDS * row.len()..];
    let shift = output % PANEL_OUTPUTS / PANEL_WORDS * 16;
    for (value, words) in row.iter_mut().zip(panel.chunks_exact(PANEL_WORDS)) {
        *value = f32::from_bits(words[output % PANEL_WORDS] >> shift << 16);
    }
}

/// Multiplies each row of `x` by the packed matrix, into the same row of `out`.
///
/// With `add`, the product is added to what `out` holds: a residual connection.
pub fn matmul(x: &[f32], packed: &[u32], out: &mut [f32], num_inputs: usize, add: bool) {
    let num_tokens = x.len() / num_inputs;
    let mut out = ArrayViewMut2::from_shape((num_tokens, out.len() / num_tokens), out)
        .expect("the shape comes from the slice's length");
    let panels = packed.par_chunks(PANEL_WORDS * num_inputs);
    let columns = out.axis_chunks_iter_mut(Axis(1), PANEL_OUTPUTS).into_par_iter();
    // A product can be over in microseconds, so threads finish together only if they steal singly.
    columns.zip(panels).with_max_len(1).for_each(|(mut out, panel)| {
        let tasks = out.axis_chunks_iter_mut(Axis(0), TASK_TOKENS).into_par_iter();
        tasks.zip(x.par_chunks(TASK_TOKENS * num_inputs)).for_each(|(out, x)| {
            Arch::new().dispatch(PanelProduct { x, panel, out, add });
        });
    });
}

struct PanelProduct<'a> {
    x: &'a [f32],
    panel: &'a [u32],
    out: ArrayViewMut2<'a, f32>,
    add: bool,
}

impl WithSimd for PanelProduct<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let panel = self.panel.as_chunks().0;
        let mut sums = [[0.0; PANEL_OUTPUTS]; TILE_TOKENS];
        let tiles = self.out.axis_chunks_iter_mut(Axis(0), TILE_TOKENS);
        for (mut out, x) in tiles.zip(self.x.chunks(TILE_TOKENS * panel.len())) {
            // Each shape is as wide as the registers allow: 2 × tokens × vectors hold sums.
            match (out.nrows(), S::REGISTER_COUNT >= 32) {
                (1, _) if S::U32_LANES < 16 => tile::<S, 1, 4>(simd, x, panel, &mut sums),
                (1, _) => tile::<S, 1, 2>(simd, x, panel, &mut sums),
                (2, _) => tile::<S, 2, 2>(simd, x, panel, &mut sums),
                (3 | 4, true) => tile::<S, 4, 2>(simd, x, panel, &mut sums),
                (_, true) => tile::<S, TILE_TOKENS, 2>(simd, x, panel, &mut sums),
                (_, false) => tile::<S, TILE_TOKENS, 1>(simd, x, panel, &mut sums),
            }
            for (row, sums) in out.rows_mut().into_iter().zip(&sums) {
                let row = row.into_slice().expect("rows are contiguous");
                match self.add {
                    false => row.copy_from_slice(&sums[..row.len()]),
                    true => row.iter_mut().zip(sums).for_each(|(out, sum)| *out += sum),
                }
            }
        }
    }
}

/// Multiplies up to `TOKENS` rows of `x` by a panel, `VECTORS` vectors of words at a time.
#[inline(always)]
fn tile<S: Simd, const TOKENS: usize, const VECTORS: usize>(
    simd: S,
    x: &[f32],
    panel: &[[u32; PANEL_WORDS]],
    sums: &mut [[f32; PANEL_OUTPUTS]; TILE_TOKENS],
) {
    let len = panel.len();
    // A short tile repeats its last token.
    let x: [&[f32]; TOKENS] = array::from_fn(|token| &x[(token * len).min(x.len() - len)..][..len]);
    let num_vectors = PANEL_WORDS / S::U32_LANES;
    for first in (0..num_vectors / VECTORS).map(|strip| strip * VECTORS) {
        let mut registers = [[[simd.splat_f32s(0.0); 2]; VECTORS]; TOKENS];
        for input in 0..len {
            if TOKENS <= 2 {
                prefetch(panel.as_ptr().wrapping_add(input + PREFETCH_INPUTS));
            }
            let words = &S::as_simd_u32s(&panel[input]).0[first..first + VECTORS];
            for (vector, &words) in words.iter().enumerate() {
                let low = simd.wrapping_dyn_shl_u32s(words, simd.splat_u32s(16));
                let high = simd.and_u32s(words, simd.splat_u32s(0xffff_0000));
                for (registers, x) in registers.iter_mut().zip(x) {
                    let x = simd.splat_f32s(x[input]);
                    for (sum, weights) in registers[vector].iter_mut().zip([low, high]) {
                        *sum = simd.mul_add_e_f32s(x, simd.transmute_f32s_u32s(weights), *sum);
                    }
                }
            }
        }
        for (sums, registers) in sums.iter_mut().zip(registers) {
            let sums = S::as_mut_simd_f32s(sums).0;
            for (vector, [low, high]) in (first..).zip(registers) {
                (sums[vector], sums[num_vectors + vector]) = (low, high);
            }
        }
    }
}

/// Starts to fetch weights that are used once, so that they displace little from the caches.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
fn prefetch(words: *const [u32; PANEL_WORDS]) {
    #[cfg(target_arch = "x86_64")]
    if let Some(sse) = pulp::core_arch::x86::Sse::try_new() {
        for line in [words.cast::<i8>(), words.cast::<i8>().wrapping_add(64)] {
            sse._mm_prefetch::<{ std::arch::x86_64::_MM_HINT_NTA }>(line);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INPUTS: usize = 19;

    /// Seeded activations, and weights both as numbers and packed.
    fn operands(num_tokens: usize, num_outputs: usize) -> (Vec<f32>, Vec<f32>, Vec<u32>) {
        let mut rng = fastrand::Rng::with_seed(1);
        let weights: Vec<_> =
            (0..num_outputs * INPUTS).map(|_| bf16::from_f32(rng.f32() - 0.5)).collect();
        let bytes: Vec<_> = weights.iter().map(|weight| weight.to_le_bytes()).collect();
        let packed = pack(&bytes.chunks(INPUTS).collect::<Vec<_>>(), INPUTS);
        let packed =
            packed.chunks(2).map(bytemuck::cast_slice).map(bytemuck::pod_read_unaligned).collect();
        let x = (0..num_tokens * INPUTS).map(|_| rng.f32() - 0.5).collect();
        (x, weights.iter().map(|weight| weight.to_f32()).collect(), packed)
    }

    #[test]
    fn a_token_gives_the_same_bits_in_any_batch() {
        let (x, _, packed) = operands(TASK_TOKENS + 5, 70);
        let product = |x: &[f32]| {
            let mut out = vec![f32::NAN; x.len() / INPUTS * 70];
            matmul(x, &packed, &mut out, INPUTS, false);
            out
        };
        let whole = product(&x);
        for batch in 1..=TILE_TOKENS + 1 {
            assert_eq!(x.chunks(batch * INPUTS).flat_map(product).collect::<Vec<_>>(), whole);
        }
    }

    #[test]
    fn every_instruction_set_adds_the_plain_product() {
        let mut sets = vec![Arch::Scalar];
        sets.push(Arch::new());
        #[cfg(target_arch = "x86_64")]
        sets.extend(pulp::x86::V3::try_new().map(Arch::V3));
        for (set, num_tokens) in sets.iter().flat_map(|set| (1..=7).map(move |n| (set, n))) {
            let (x, weights, packed) = operands(num_tokens, 61);
            let mut sums = ndarray::Array2::ones((num_tokens, 61));
            let out = sums.view_mut();
            set.dispatch(PanelProduct { x: &x, panel: &packed, out, add: true });
            for ((token, output), sum) in sums.indexed_iter() {
                let pairs = x[token * INPUTS..][..INPUTS].iter().zip(&weights[output * INPUTS..]);
                let expected = 1.0 + pairs.map(|(x, weight)| x * weight).sum::<f32>();
                assert!((sum - expected).abs() < 1e-5, "{set:?}: {sum} is not {expected}");
            }
        }
    }
}
