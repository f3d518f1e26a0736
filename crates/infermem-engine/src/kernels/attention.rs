//! Causal attention over paged keys and values.

use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use super::vector::{add_weighted_rows, dot, exp};
use crate::config::Heads;

/// Positions scored between two updates of the running softmax. It is not the block size, so
/// that the block size cannot change a result.
const SPAN: usize = 64;

/// One layer's keys and values, each `[block, token, head, dim]`, and a batch's view of them.
#[derive(Clone, Copy, Debug)]
pub struct Paged<'a> {
    pub keys: &'a [f32],
    pub values: &'a [f32],
    pub block_size: usize,
    /// One row of block ids for each sequence.
    pub block_tables: &'a [i32],
    /// Where each sequence's tokens start in the batch, and then their total.
    pub cu_seqlens: &'a [i32],
    /// Each token's position in its sequence.
    pub positions: &'a [i64],
}

/// Attends from the queries at the start of each row of `qkv` to all positions up to their own.
pub fn attention(qkv: &[f32], kv: Paged<'_>, out: &mut [f32], heads: Heads) {
    let table_len = kv.block_tables.len() / (kv.cu_seqlens.len() - 1);
    out.par_chunks_mut(heads.dim).enumerate().for_each(|(index, out)| {
        let (token, head) = (index / heads.num_query, index % heads.num_query);
        let sequence = kv.cu_seqlens.partition_point(|&start| start as usize <= token) - 1;
        Arch::new().dispatch(Head {
            query: &qkv[token * heads.qkv_size() + head * heads.dim..][..heads.dim],
            kv: &kv,
            table: &kv.block_tables[sequence * table_len..][..table_len],
            context_len: kv.positions[token] as usize + 1,
            slot_len: heads.kv_size(),
            head_start: head / (heads.num_query / heads.num_kv) * heads.dim,
            out,
        });
    });
}

/// The work of one query head of one token.
struct Head<'a> {
    query: &'a [f32],
    kv: &'a Paged<'a>,
    table: &'a [i32],
    context_len: usize,
    slot_len: usize,
    head_start: usize,
    out: &'a mut [f32],
}

impl WithSimd for Head<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        // The usual sizes get loops unrolled for them.
        match self.query.len() {
            64 => self.attend(simd, 64),
            128 => self.attend(simd, 128),
            dim => self.attend(simd, dim),
        }
    }
}

impl Head<'_> {
    #[inline(always)]
    fn attend<S: Simd>(self, simd: S, dim: usize) {
        let (kv, query, out) = (*self.kv, &self.query[..dim], &mut self.out[..dim]);
        let scale = (dim as f32).sqrt().recip();
        let (mut block, mut offset) = (0, 0);
        let (mut max, mut total) = (f32::NEG_INFINITY, 0.0);
        out.fill(0.0);
        for first in (0..self.context_len).step_by(SPAN) {
            let (mut starts, mut weights) = ([0; SPAN], [f32::NEG_INFINITY; SPAN]);
            let starts = &mut starts[..SPAN.min(self.context_len - first)];
            for (start, weight) in starts.iter_mut().zip(&mut weights) {
                let slot = self.table[block] as usize * kv.block_size + offset;
                offset += 1;
                if offset == kv.block_size {
                    (block, offset) = (block + 1, 0);
                }
                *start = slot * self.slot_len + self.head_start;
                *weight = scale * dot(simd, query, &kv.keys[*start..][..dim]);
            }
            let new_max = weights.iter().fold(max, |max, &weight| max.max(weight));
            let fade = exp(max - new_max);
            max = new_max;
            weights.iter_mut().for_each(|weight| *weight = exp(*weight - max));
            total = total * fade + dot(simd, &weights, &[1.0; SPAN]);
            out.iter_mut().for_each(|out| *out *= fade);
            add_weighted_rows(simd, out, kv.values, starts, &weights);
        }
        out.iter_mut().for_each(|out| *out /= total);
    }
}
