//! The arrays that attention kernels read, and the step that they describe.

#![expect(unsafe_code, reason = "it lends Python's arrays to the manager")]

use std::ops::Range;

use infermem::kv;
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::{
    array::{Integer, Output},
    error::refused,
};

/// One layer group's arrays, which `KvManager.prepare` fills in place. Give only those that your
/// kernels take, as contiguous NumPy arrays or torch tensors in host memory.
///
/// `block_tables` has a row for each sequence. `slot_mapping` and `positions` are int64,
/// `has_initial_state` is uint8 or bool, and the rest are int32 or uint32. `flashinfer` is its
/// `(indptr, indices, last_page_len)`. Each array is written to its end, so a larger one is padded.
/// With `page_size`, tables count pages of that many tokens.
#[pyclass(module = "infermem", frozen)]
pub struct Metadata {
    block_tables: Option<Output<i32>>,
    slot_mapping: Option<Output<i64>>,
    positions: Option<Output<i64>>,
    context_lens: Option<Output<i32>>,
    has_initial_state: Option<Output<u8>>,
    cu_seqlens_q: Option<Output<i32>>,
    cu_seqlens_k: Option<Output<i32>>,
    flashinfer: Option<[Output<i32>; 3]>,
    page_size: Option<usize>,
    /// Of every array.
    addresses: Vec<Range<usize>>,
}

type Array<'py> = Bound<'py, PyAny>;

fn output<T: Integer>(
    name: &str,
    array: Option<Array<'_>>,
    addresses: &mut Vec<Range<usize>>,
) -> PyResult<Option<Output<T>>> {
    let num_axes = if name == "block_tables" { 2 } else { 1 };
    let output = array.map(|array| Output::new(name, &array, num_axes)).transpose()?;
    addresses.extend(output.iter().map(Output::addresses));
    Ok(output)
}

#[pymethods]
impl Metadata {
    #[new]
    #[pyo3(signature = (
        *, block_tables = None, slot_mapping = None, positions = None, context_lens = None,
        has_initial_state = None, cu_seqlens_q = None, cu_seqlens_k = None, flashinfer = None,
        page_size = None
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        block_tables: Option<Array<'_>>,
        slot_mapping: Option<Array<'_>>,
        positions: Option<Array<'_>>,
        context_lens: Option<Array<'_>>,
        has_initial_state: Option<Array<'_>>,
        cu_seqlens_q: Option<Array<'_>>,
        cu_seqlens_k: Option<Array<'_>>,
        flashinfer: Option<[Array<'_>; 3]>,
        page_size: Option<usize>,
    ) -> PyResult<Self> {
        let flashinfer = flashinfer.map(|[indptr, indices, last_page_len]| {
            PyResult::Ok([
                Output::new("indptr", &indptr, 1)?,
                Output::new("indices", &indices, 1)?,
                Output::new("last_page_len", &last_page_len, 1)?,
            ])
        });
        let flashinfer = flashinfer.transpose()?;
        let mut addresses = Vec::from_iter(flashinfer.iter().flatten().map(Output::addresses));
        Ok(Self {
            block_tables: output("block_tables", block_tables, &mut addresses)?,
            slot_mapping: output("slot_mapping", slot_mapping, &mut addresses)?,
            positions: output("positions", positions, &mut addresses)?,
            context_lens: output("context_lens", context_lens, &mut addresses)?,
            has_initial_state: output("has_initial_state", has_initial_state, &mut addresses)?,
            cu_seqlens_q: output("cu_seqlens_q", cu_seqlens_q, &mut addresses)?,
            cu_seqlens_k: output("cu_seqlens_k", cu_seqlens_k, &mut addresses)?,
            flashinfer,
            page_size,
            addresses,
        })
    }
}

impl Metadata {
    /// # Safety
    ///
    /// Its arrays do not overlap, and nothing else reads or writes them while the result lives.
    unsafe fn lend(&self) -> kv::Metadata<'_> {
        let mut lent =
            self.page_size.into_iter().fold(kv::Metadata::new(), kv::Metadata::page_size);
        macro_rules! lend {
            ($($name:ident),*) => {$(
                if let Some(array) = &self.$name {
                    // SAFETY: the caller has made sure that nothing else reaches this array.
                    lent = lent.$name(unsafe { array.slice() });
                }
            )*};
        }
        lend!(slot_mapping, positions, context_lens, has_initial_state, cu_seqlens_q, cu_seqlens_k);
        if let Some(tables) = &self.block_tables {
            // SAFETY: the caller has made sure that nothing else reaches this array.
            lent = lent.block_tables(unsafe { tables.slice() }, tables.shape()[1]);
        }
        if let Some([indptr, indices, last_page_len]) = &self.flashinfer {
            // SAFETY: the caller has made sure that nothing else reaches these three arrays.
            lent =
                unsafe { lent.flashinfer(indptr.slice(), indices.slice(), last_page_len.slice()) };
        }
        lent
    }
}

/// The size of a prepared step. Before its kernels, run the `copies`, which are pairs of a source
/// block and a destination, and fill the blocks in `clears` with zeros.
#[pyclass(module = "infermem", frozen, get_all)]
pub struct Step {
    num_sequences: usize,
    num_tokens: usize,
    max_query_len: usize,
    max_context_len: usize,
    copies: Vec<(usize, usize)>,
    clears: Vec<usize>,
}

pub fn pairs(copies: &[kv::BlockCopy]) -> Vec<(usize, usize)> {
    copies.iter().map(|copy| (copy.source.index(), copy.destination.index())).collect()
}

pub fn prepare(
    kv: &mut kv::KvManager,
    batch: &[&kv::Sequence],
    groups: &[PyRef<'_, Metadata>],
) -> PyResult<Step> {
    let addresses = groups.iter().flat_map(|group| &group.addresses);
    let mut addresses = Vec::from_iter(addresses.filter(|range| !range.is_empty()));
    addresses.sort_unstable_by_key(|range| range.start);
    if addresses.windows(2).any(|pair| pair[0].end > pair[1].start) {
        return Err(PyValueError::new_err("two of the metadata's arrays share memory"));
    }
    // SAFETY: no two arrays overlap. This thread has the GIL, and runs no Python until it is done.
    let mut lent = Vec::from_iter(groups.iter().map(|group| unsafe { group.lend() }));
    let step = kv.prepare(batch.iter().copied(), &mut lent[..]).map_err(refused)?;
    Ok(Step {
        num_sequences: step.num_sequences,
        num_tokens: step.num_tokens,
        max_query_len: step.max_query_len,
        max_context_len: step.max_context_len,
        copies: pairs(step.copies),
        clears: step.clears.iter().map(|block| block.index()).collect(),
    })
}
