//! One array of any dtype and layout. `arrays.py` builds the same ones with NumPy and PyTorch.

use anyhow::Result;
use infermem_wire::{Bytes, DType, Tensor, WireDType};
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Case {
    dtype: String,
    /// Of the storage, before the view is taken.
    shape: [usize; 3],
    view: View,
    pub threshold_bytes: usize,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum View {
    Contiguous,
    Transposed,
    Permuted,
    Narrowed,
    Stepped,
    Broadcast,
    Reversed,
    Scalar,
    Empty,
}

impl Case {
    pub fn tensor(&self) -> Result<Tensor> {
        let dtype: WireDType = self.dtype.parse()?;
        let [a, b, c] = self.shape;
        let modulus = if dtype.element() == Some(DType::Bool) { 2 } else { 251 };
        let storage: Bytes = (0..a * b * c * dtype.size_in_bytes())
            .map(|i| (i * i % 65_521 % modulus) as u8)
            .collect();
        let whole = Tensor::from_bytes(dtype, &self.shape, storage.clone())?;
        let strided = |shape: &[usize], strides: &[isize], offset| {
            Tensor::from_strided_bytes(dtype, shape, strides, offset, storage.clone())
        };
        let (plane, row) = ((b * c) as isize, c as isize);
        Ok(match self.view {
            View::Contiguous => whole,
            View::Transposed => whole.permute(&[0, 2, 1])?,
            View::Permuted => whole.permute(&[2, 0, 1])?,
            View::Narrowed => whole.narrow(2, 1..c)?,
            View::Stepped => strided(&[a, b, c.div_ceil(2)], &[plane, row, 2], 0)?,
            View::Broadcast => strided(&self.shape, &[plane, 0, 1], 0)?,
            View::Reversed => strided(&self.shape, &[plane, -row, -1], b * c - 1)?,
            View::Scalar => strided(&[], &[], b * c + c + 1)?,
            View::Empty => whole.narrow(1, 0..0)?,
        })
    }
}
