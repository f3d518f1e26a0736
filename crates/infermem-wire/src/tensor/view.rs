//! Strided views of a tensor's storage.

use std::ops::Range;

use bytes::Bytes;
use smallvec::{SmallVec, smallvec};

use super::{Shape, Tensor, checked_len_bytes};
use crate::WireDType;
use crate::error::{Error, ErrorKind, Result};

/// Where the elements of a view lie in its storage, counted in elements.
#[derive(Clone)]
pub(super) struct Strides {
    pub(super) steps: SmallVec<[isize; 4]>,
    pub(super) offset: usize,
}

impl Tensor {
    /// A view of `storage` with any strides: permuted, stepped, zero (broadcast) or negative.
    ///
    /// Element `[i, j, …]` is element `offset + i * strides[0] + j * strides[1] + …` of the storage.
    /// Strides and offset count elements, as in PyTorch.
    ///
    /// ```
    /// use infermem_wire::{Bytes, DType, Tensor};
    ///
    /// let storage = Bytes::from_static(&[1, 2, 3]);
    /// let reversed_twice = Tensor::from_strided_bytes(DType::U8, &[2, 3], &[0, -1], 2, storage)?;
    /// assert_eq!(*reversed_twice.values::<u8>()?, [3, 2, 1, 3, 2, 1]);
    /// # Ok::<(), infermem_wire::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If there is not one stride for each dimension, or an element lies outside `storage`.
    pub fn from_strided_bytes(
        dtype: impl Into<WireDType>,
        shape: &[usize],
        strides: &[isize],
        offset: usize,
        storage: Bytes,
    ) -> Result<Self> {
        let dtype = dtype.into();
        let len_bytes = checked_len_bytes(dtype, shape)?;
        if strides.len() != shape.len() {
            return Err(invalid_view(format!("the list of strides {strides:?}"), shape));
        }
        let shape = Shape::from_slice(shape);
        if len_bytes == 0 {
            return Ok(Self::from_checked_parts(dtype, shape, Bytes::new()));
        }

        // No overflow: the dimensions, less one each, sum to under 2^63.
        let (mut first, mut last) = (offset as i128, offset as i128);
        for (&len, &step) in shape.iter().zip(strides) {
            let reach = (len as i128 - 1) * step as i128;
            *if reach < 0 { &mut first } else { &mut last } += reach;
        }
        let size = dtype.size_in_bytes();
        let num_elements = storage.len() / size;
        if first < 0 || last >= num_elements as i128 {
            return Err(ErrorKind::ViewOutOfBounds { first, last, num_elements }.into());
        }

        let dense = c_order(&shape);
        if (0..shape.len()).all(|axis| shape[axis] == 1 || strides[axis] == dense[axis]) {
            let data = storage.slice(offset * size..offset * size + len_bytes);
            return Ok(Self::from_checked_parts(dtype, shape, data));
        }
        let strides = Box::new(Strides { steps: SmallVec::from_slice(strides), offset });
        Ok(Self { dtype, shape, data: storage, strides: Some(strides) })
    }

    /// A view whose dimension `i` is this tensor's dimension `axes[i]`; `[1, 0]` transposes a matrix.
    ///
    /// # Errors
    ///
    /// If `axes` does not name each dimension once.
    pub fn permute(&self, axes: &[usize]) -> Result<Self> {
        let rank = self.shape.len();
        if axes.len() != rank || !(0..rank).all(|axis| axes.contains(&axis)) {
            return Err(invalid_view(format!("the permutation {axes:?}"), &self.shape));
        }
        let Strides { steps, offset } = self.layout();
        let shape: Shape = axes.iter().map(|&axis| self.shape[axis]).collect();
        let steps: SmallVec<[isize; 4]> = axes.iter().map(|&axis| steps[axis]).collect();
        Self::from_strided_bytes(self.dtype, &shape, &steps, offset, self.data.clone())
    }

    /// A view of the positions `range` along `axis`.
    ///
    /// # Errors
    ///
    /// If there is no such axis, or the range does not lie within it.
    pub fn narrow(&self, axis: usize, range: Range<usize>) -> Result<Self> {
        if range.start > range.end || self.shape.get(axis).is_none_or(|&len| range.end > len) {
            return Err(invalid_view(format!("the range {range:?} of axis {axis}"), &self.shape));
        }
        let Strides { steps, mut offset } = self.layout();
        let mut shape = self.shape.clone();
        shape[axis] = range.len();
        if !range.is_empty() {
            offset = offset.wrapping_add_signed(range.start as isize * steps[axis]);
        }
        Self::from_strided_bytes(self.dtype, &shape, &steps, offset, self.data.clone())
    }

    fn layout(&self) -> Strides {
        match &self.strides {
            Some(strides) => Strides::clone(strides),
            None => Strides { steps: c_order(&self.shape), offset: 0 },
        }
    }

    /// The bytes of the element at position `index` in C order.
    pub(super) fn element(&self, mut index: usize) -> &[u8] {
        if let Some(strides) = &self.strides {
            let mut at = strides.offset;
            for (&len, &step) in self.shape.iter().zip(&strides.steps).rev() {
                at = at.wrapping_add_signed((index % len) as isize * step);
                index /= len;
            }
            index = at;
        }
        let size = self.dtype.size_in_bytes();
        &self.data[index * size..][..size]
    }
}

fn c_order(shape: &[usize]) -> SmallVec<[isize; 4]> {
    let mut steps = smallvec![1; shape.len()];
    for axis in (1..shape.len()).rev() {
        steps[axis - 1] = steps[axis] * shape[axis] as isize;
    }
    steps
}

fn invalid_view(request: String, shape: &[usize]) -> Error {
    ErrorKind::InvalidView { request, shape: shape.to_vec() }.into()
}
