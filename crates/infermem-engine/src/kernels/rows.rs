//! Operators that work on each token's row by itself.

use infermem::dtype::bf16;
use pulp::Arch;
use rayon::prelude::*;

use super::vector::exp;
use crate::config::Heads;

/// Fewer rows than this are not worth another thread.
const MIN_ROWS: usize = 8;

/// Scales each row of `x` to a root mean square of one, and then by `weight`.
pub fn rms_norm(x: &[f32], weight: &[bf16], out: &mut [f32], epsilon: f32) {
    let rows = out.par_chunks_mut(weight.len()).zip(x.par_chunks(weight.len()));
    rows.with_min_len(MIN_ROWS).for_each(|(out, x)| {
        let mean_square = x.iter().map(|x| x * x).sum::<f32>() / x.len() as f32;
        let scale = (mean_square + epsilon).sqrt().recip();
        for ((out, x), weight) in out.iter_mut().zip(x).zip(weight) {
            *out = x * scale * weight.to_f32();
        }
    });
}

/// Applies rotary position embedding to the queries and keys in each row of `qkv`.
pub fn rope(qkv: &mut [f32], positions: &[i64], frequencies: &[f32], heads: Heads) {
    let rows = qkv.par_chunks_mut(heads.qkv_size()).zip(positions);
    rows.with_min_len(MIN_ROWS).for_each(|(row, &position)| {
        for (pair, frequency) in frequencies.iter().enumerate() {
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            for head in row.chunks_exact_mut(heads.dim).take(heads.num_query + heads.num_kv) {
                let (a, b) = (head[pair], head[pair + heads.dim / 2]);
                (head[pair], head[pair + heads.dim / 2]) = (a * cos - b * sin, b * cos + a * sin);
            }
        }
    });
}

/// Writes the keys and values in each row of `qkv` to that token's slot.
pub fn store_kv(qkv: &[f32], slots: &[i64], keys: &mut [f32], values: &mut [f32], heads: Heads) {
    let len = heads.kv_size();
    for (row, &slot) in qkv.chunks(heads.qkv_size()).zip(slots) {
        let (key, value) = row[heads.query_size()..].split_at(len);
        keys[slot as usize * len..][..len].copy_from_slice(key);
        values[slot as usize * len..][..len].copy_from_slice(value);
    }
}

/// `silu(gate) * up`, where a row of `gate_up` has `len` values of each.
pub fn swiglu(gate_up: &[f32], out: &mut [f32], len: usize) {
    let rows = out.par_chunks_mut(len).zip(gate_up.par_chunks(2 * len));
    rows.with_min_len(MIN_ROWS).for_each(|(out, row)| {
        Arch::new().dispatch(
            #[inline(always)]
            || {
                for ((out, &gate), up) in out.iter_mut().zip(row).zip(&row[len..]) {
                    *out = gate / (1.0 + exp(-gate)) * up;
                }
            },
        );
    });
}

/// Copies the row of each sequence's last token, the only one whose logits are needed.
pub fn last_rows(x: &[f32], cu_seqlens: &[i32], out: &mut [f32], len: usize) {
    for (out, &end) in out.chunks_mut(len).zip(&cu_seqlens[1..]) {
        out.copy_from_slice(&x[(end as usize - 1) * len..][..len]);
    }
}

/// The index of the first largest value in each row of `logits`.
pub fn argmax(logits: &[f32], out: &mut [u32], len: usize) {
    out.par_iter_mut().zip(logits.par_chunks(len)).for_each(|(out, row)| {
        let max = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        *out = row.iter().position(|&logit| logit == max).unwrap_or(0) as u32;
    });
}

/// Replaces each row of `logits` with the running totals of its softmax at `temperature`, scaled so
/// that the likeliest token weighs one.
pub fn cumulate(logits: &mut [f32], temperature: f64, len: usize) {
    logits.par_chunks_mut(len).for_each(|row| {
        let max = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        // An f32 total would drop the many small weights of a large vocabulary.
        let mut total = 0.0;
        for logit in row {
            total += (f64::from(*logit - max) / temperature).exp();
            *logit = total as f32;
        }
    });
}
