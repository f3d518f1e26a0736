//! Tensors: shared bytes with a dtype and a shape.

mod gather;
mod simd;
mod transpose;
pub(crate) mod triple;
mod view;

use std::borrow::Cow;
use std::fmt;

use bytemuck::Pod;
use bytes::Bytes;
use infermem_dtype::{DType, Element};
use smallvec::SmallVec;

use self::view::Strides;
use crate::WireDType;
use crate::error::{Error, ErrorKind, Result};
use crate::limits::Limit;

pub(crate) type Shape = SmallVec<[usize; 4]>;

/// An n-dimensional array in host memory, which may be a strided view.
///
/// It shares its bytes: cloning, taking a view, encoding and decoding do not copy a large
/// contiguous tensor. Two tensors are equal when their dtype (spelling included), shape and bytes in
/// C order are.
///
/// ```
/// use infermem_wire::Tensor;
///
/// let matrix = Tensor::from_vec(vec![1i32, 2, 3, 4, 5, 6], &[2, 3])?;
/// let view = matrix.narrow(1, 1..3)?.permute(&[1, 0])?;
/// assert_eq!(*view.values::<i32>()?, [2, 5, 3, 6]);
/// # Ok::<(), infermem_wire::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    dtype: WireDType,
    /// Has passed `checked_len_bytes`.
    shape: Shape,
    /// Without `strides`, exactly the elements in C order; with them, storage that they stay inside.
    data: Bytes,
    /// Boxed because decoded tensors, of which a message has hundreds, never have it.
    strides: Option<Box<Strides>>,
}

impl Tensor {
    /// The most dimensions that a tensor can have, as in NumPy.
    pub const MAX_DIMENSIONS: usize = 64;

    /// Takes `values`, in C order, without copying them.
    ///
    /// # Errors
    ///
    /// If `shape` does not have that many elements.
    pub fn from_vec<T: Element>(values: Vec<T>, shape: &[usize]) -> Result<Self> {
        Self::from_bytes(T::DTYPE, shape, share(values))
    }

    /// A tensor of no dimensions.
    pub fn scalar<T: Element>(value: T) -> Self {
        const { assert!(size_of::<T>() == T::DTYPE.size_in_bytes()) };
        Self::from_checked_parts(T::DTYPE.into(), Shape::new(), share(vec![value]))
    }

    /// A bool tensor with a copy of `values`, in C order.
    ///
    /// # Errors
    ///
    /// If `shape` does not have that many elements.
    pub fn from_bools(values: &[bool], shape: &[usize]) -> Result<Self> {
        Self::from_bytes(DType::Bool, shape, Bytes::copy_from_slice(bytemuck::cast_slice(values)))
    }

    /// Shares `data`, in C order and at any alignment.
    ///
    /// [`Bytes::from_owner`] lends memory that something else owns, such as a pinned buffer.
    ///
    /// # Errors
    ///
    /// If `data` is not exactly as long as `dtype` and `shape` need.
    pub fn from_bytes(dtype: impl Into<WireDType>, shape: &[usize], data: Bytes) -> Result<Self> {
        let dtype = dtype.into();
        expect_len(checked_len_bytes(dtype, shape)?, data.len())?;
        Ok(Self::from_checked_parts(dtype, Shape::from_slice(shape), data))
    }

    /// The caller has checked `data.len()` against `checked_len_bytes`.
    #[inline]
    pub(crate) fn from_checked_parts(dtype: WireDType, shape: Shape, data: Bytes) -> Self {
        Self { dtype, shape, data, strides: None }
    }

    /// The same tensor in NumPy's spelling, for a field that Python declares as `np.ndarray`.
    ///
    /// # Errors
    ///
    /// If NumPy has no such dtype.
    pub fn to_numpy(&self) -> Result<Self> {
        Ok(Self { dtype: self.dtype.to_numpy()?, ..self.clone() })
    }

    /// The element type and its spelling.
    #[inline]
    pub fn dtype(&self) -> WireDType {
        self.dtype
    }

    /// The length of each dimension.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    #[inline]
    pub fn num_elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The size of the elements in C order, as on the wire.
    #[inline(always)]
    pub fn len_bytes(&self) -> usize {
        match self.as_bytes() {
            Some(data) => data.len(),
            None => self.num_elements() * self.dtype.size_in_bytes(),
        }
    }

    /// The bytes in C order, if that is how they lie in memory.
    #[inline]
    pub fn as_bytes(&self) -> Option<&Bytes> {
        self.strides.is_none().then_some(&self.data)
    }

    /// The bytes in C order: shared if the tensor is contiguous, and gathered if not.
    ///
    /// # Errors
    ///
    /// If there is no memory for the copy, as a broadcast view can ask for.
    pub fn to_bytes(&self) -> Result<Bytes> {
        match self.as_bytes() {
            Some(data) => Ok(data.clone()),
            None => Ok(self.copy_to_vec::<u8>()?.into()),
        }
    }

    /// Writes the bytes, in C order, into a buffer of the caller's.
    ///
    /// # Errors
    ///
    /// If `out` is not exactly [`len_bytes`](Self::len_bytes) long.
    pub fn copy_to_slice(&self, out: &mut [u8]) -> Result<()> {
        expect_len(self.len_bytes(), out.len())?;
        match &self.strides {
            Some(strides) => {
                gather::gather(&self.data, self.dtype.size_in_bytes(), &self.shape, strides, out);
            }
            None => out.copy_from_slice(&self.data),
        }
        Ok(())
    }

    /// The elements in C order.
    ///
    /// They are borrowed when the tensor is contiguous, aligned for `T` and little-endian, and
    /// copied otherwise. Frames from a socket are often misaligned.
    ///
    /// # Errors
    ///
    /// If the elements are not of type `T`, or there is no memory for the copy.
    pub fn values<T: Element>(&self) -> Result<Cow<'_, [T]>> {
        const { assert!(size_of::<T>() == T::DTYPE.size_in_bytes()) };
        self.expect_dtype(T::DTYPE)?;
        let big_endian = self.dtype.is_big_endian();
        if !big_endian
            && let Some(data) = self.as_bytes()
            && let Ok(values) = bytemuck::try_cast_slice(data)
        {
            return Ok(Cow::Borrowed(values));
        }
        let mut values = self.copy_to_vec::<T>()?;
        if big_endian {
            // The two parts of a complex number keep their places.
            let parts =
                if matches!(T::DTYPE, DType::Complex64 | DType::Complex128) { 2 } else { 1 };
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut values);
            bytes.chunks_exact_mut(size_of::<T>() / parts).for_each(<[u8]>::reverse);
        }
        Ok(Cow::Owned(values))
    }

    /// The elements of a bool tensor in C order, borrowed when it is contiguous.
    ///
    /// # Errors
    ///
    /// If the dtype is not bool, a byte is above 1, or there is no memory for the copy.
    pub fn bools(&self) -> Result<Cow<'_, [bool]>> {
        self.expect_dtype(DType::Bool)?;
        let bytes = match self.as_bytes() {
            Some(data) => match bytemuck::checked::try_cast_slice(data) {
                Ok(values) => return Ok(Cow::Borrowed(values)),
                Err(_) => Cow::Borrowed(&**data),
            },
            None => Cow::Owned(self.copy_to_vec::<u8>()?),
        };
        match bytes.iter().position(|&byte| byte > 1) {
            Some(index) => Err(ErrorKind::InvalidBool { index, byte: bytes[index] }.into()),
            None => Ok(bytes.into_owned().into_iter().map(|byte| byte == 1).collect()),
        }
    }

    fn expect_dtype(&self, requested: DType) -> Result<()> {
        if self.dtype.element() != Some(requested) {
            return Err(ErrorKind::DTypeMismatch { requested, actual: self.dtype }.into());
        }
        Ok(())
    }

    /// `T` is `u8` or has the size of an element.
    fn copy_to_vec<T: Pod>(&self) -> Result<Vec<T>> {
        let len_bytes = self.len_bytes();
        let mut values = bytemuck::try_zeroed_vec(len_bytes / size_of::<T>())
            .map_err(|()| ErrorKind::OutOfMemory { len_bytes })?;
        self.copy_to_slice(bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }
}

/// The size of a tensor's data, if the shape is one that a tensor can have.
#[inline(always)]
pub(crate) fn checked_len_bytes(dtype: WireDType, shape: &[usize]) -> Result<usize> {
    Limit::Dimensions.check(shape.len() as u64, Tensor::MAX_DIMENSIONS as u64)?;
    // Zeros are left out of the bound, so that no product of dimensions can overflow later.
    let (mut bound, mut len_bytes) = (dtype.size_in_bytes(), dtype.size_in_bytes());
    for &len in shape {
        bound = bound.saturating_mul(len.max(1));
        len_bytes = len_bytes.wrapping_mul(len);
    }
    if isize::try_from(bound).is_ok() { Ok(len_bytes) } else { Err(overflow(shape)) }
}

#[cold]
fn overflow(shape: &[usize]) -> Error {
    ErrorKind::ShapeOverflow { shape: shape.to_vec() }.into()
}

#[inline]
pub(crate) fn expect_len(expected_bytes: usize, actual_bytes: usize) -> Result<()> {
    if expected_bytes != actual_bytes {
        return Err(ErrorKind::DataLength { expected_bytes, actual_bytes }.into());
    }
    Ok(())
}

fn share<T: Element>(values: Vec<T>) -> Bytes {
    struct Owner<T>(Vec<T>);

    impl<T: Pod> AsRef<[u8]> for Owner<T> {
        fn as_ref(&self) -> &[u8] {
            bytemuck::cast_slice(&self.0)
        }
    }

    Bytes::from_owner(Owner(values))
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.dtype == other.dtype
            && self.shape == other.shape
            && match (self.as_bytes(), other.as_bytes()) {
                (Some(ours), Some(theirs)) => ours == theirs,
                _ => (0..self.num_elements()).all(|i| self.element(i) == other.element(i)),
            }
    }
}

impl Eq for Tensor {}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut f = f.debug_struct("Tensor");
        f.field("dtype", &self.dtype).field("shape", &self.shape);
        if let Some(strides) = &self.strides {
            f.field("strides", &strides.steps).field("offset", &strides.offset);
        }
        f.finish_non_exhaustive()
    }
}
