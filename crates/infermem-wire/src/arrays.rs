//! Conversions to and from `ndarray`'s arrays.

use std::borrow::Cow;

use bytes::Bytes;
use infermem_dtype::Element;
use ndarray::{ArcArray, Array, ArrayBase, ArrayView, Axis, CowArray, Data, Dimension};

use crate::Tensor;
use crate::error::{Result, mismatch};

/// With the feature `ndarray`.
impl Tensor {
    /// Takes an array with any strides.
    ///
    /// An owned array keeps its memory and its strides, with no copy. A view is copied, but what it
    /// broadcasts is copied only once. The dtype has PyTorch's spelling; see
    /// [`to_numpy`](Self::to_numpy).
    ///
    /// ```
    /// use infermem_wire::Tensor;
    /// use ndarray::{Ix2, array};
    ///
    /// let tensor = Tensor::from_array(array![[1i32, 2, 3], [4, 5, 6]].reversed_axes())?;
    /// assert_eq!(tensor.to_array::<i32, Ix2>()?, array![[1, 4], [2, 5], [3, 6]]);
    /// # Ok::<(), infermem_wire::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If it has more than [`MAX_DIMENSIONS`](Self::MAX_DIMENSIONS), or is too large to address.
    pub fn from_array<T, S, D>(mut array: ArrayBase<S, D>) -> Result<Self>
    where
        T: Element,
        S: Data<Elem = T>,
        D: Dimension,
    {
        let shape = array.shape().to_vec();
        let broadcast = Vec::from_iter(
            (0..shape.len()).filter(|&axis| shape[axis] > 1 && array.strides()[axis] == 0),
        );
        broadcast.iter().for_each(|&axis| array.collapse_axis(Axis(axis), 0));
        let array = array.into_owned();
        let mut strides = array.strides().to_vec();
        broadcast.iter().for_each(|&axis| strides[axis] = 0);

        let (values, offset) = array.into_raw_vec_and_offset();
        let len = values.len();
        let storage = Self::from_vec(values, &[len])?.to_bytes()?;
        Self::from_strided_bytes(T::DTYPE, &shape, &strides, offset.unwrap_or(0), storage)
    }

    /// Shares the memory of an array that has other owners, unless it has gaps between its elements.
    /// They copy it before they write, so the tensor never changes.
    ///
    /// # Errors
    ///
    /// As for [`from_array`](Self::from_array).
    pub fn from_shared_array<T: Element, D: Dimension + 'static>(
        array: ArcArray<T, D>,
    ) -> Result<Self> {
        struct Owner<T, D>(ArcArray<T, D>);

        impl<T: Element, D: Dimension> AsRef<[u8]> for Owner<T, D> {
            fn as_ref(&self) -> &[u8] {
                bytemuck::cast_slice(self.0.as_slice_memory_order().unwrap_or_default())
            }
        }

        let Some(dense) = array.as_slice_memory_order().filter(|dense| !dense.is_empty()) else {
            return Self::from_array(array);
        };
        let offset = (array.as_ptr().addr() - dense.as_ptr().addr()) / size_of::<T>();
        let storage = Bytes::from_owner(Owner(array.clone()));
        Self::from_strided_bytes(T::DTYPE, array.shape(), array.strides(), offset, storage)
    }

    /// The elements as an array in C order, which is a view whenever [`values`](Self::values) would
    /// borrow. `IxDyn` takes any number of dimensions.
    ///
    /// # Errors
    ///
    /// If the elements are not of type `T`, `D` has another number of dimensions, or there is no
    /// memory for the copy.
    pub fn to_array<T: Element, D: Dimension>(&self) -> Result<CowArray<'_, T, D>> {
        let rank = self.shape().len();
        if let Some(expected) = D::NDIM.filter(|&expected| expected != rank) {
            let found = format_args!("shape {:?}", self.shape());
            return Err(mismatch(format_args!("{expected} dimensions"), found));
        }
        let mut shape = D::zeros(rank);
        self.shape().iter().enumerate().for_each(|(axis, &len)| shape[axis] = len);
        let array = match self.values()? {
            Cow::Borrowed(values) => ArrayView::from_shape(shape, values).map(CowArray::from),
            Cow::Owned(values) => Array::from_shape_vec(shape, values).map(CowArray::from),
        };
        array.map_err(|error| mismatch("a shape that ndarray can hold", error))
    }
}
