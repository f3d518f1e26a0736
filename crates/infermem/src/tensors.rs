//! Device buffers to and from the tensors that messages carry.

use thiserror::Error;

use crate::{
    DType,
    device::{self, Buffer, Stream},
    wire::{self, ErrorKind, Tensor, WireDType},
};

/// A tensor cannot be copied to or from a device.
#[derive(Debug, Error)]
#[non_exhaustive]
pub enum TensorCopyError {
    /// The tensor is not valid, is not as long as the buffer, or does not fit in host memory.
    #[error(transparent)]
    Tensor(#[from] wire::Error),
    /// The device refused.
    #[error(transparent)]
    Device(#[from] device::Error),
    /// A kernel would misread the bytes.
    #[error("{dtype} is big-endian and devices are not: convert it with `Tensor::values`")]
    #[non_exhaustive]
    BigEndian {
        /// The tensor's dtype.
        dtype: WireDType,
    },
}

/// Waits for `stream`, then copies all of `src` into a tensor, in C order.
///
/// The tensor owns its bytes, even on the host device, so the buffer can be written again while a
/// message that carries the tensor is still being sent.
///
/// ```
/// use infermem::{DType, Device, device::StreamMode, download_tensor, upload_tensor, wire::Tensor};
///
/// let device = Device::host();
/// let stream = device.stream(StreamMode::Queued)?;
/// let tensor = Tensor::from_vec(vec![0.5f32; 6], &[2, 3])?;
/// let buffer = device.alloc(tensor.len_bytes(), "logits")?;
/// upload_tensor(&stream, &tensor, &buffer)?;
/// assert_eq!(download_tensor(&stream, &buffer, DType::F32, &[2, 3])?, tensor);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
///
/// If `src` is not exactly as long as `dtype` and `shape` need ([`Buffer::slice`] takes a part),
/// `dtype` is big-endian, or the stream fails.
pub fn download_tensor(
    stream: &Stream,
    src: &Buffer,
    dtype: impl Into<WireDType>,
    shape: &[usize],
) -> Result<Tensor, TensorCopyError> {
    let dtype = dtype.into();
    let len_bytes = shape.iter().fold(dtype.size_in_bytes(), |len, &n| len.saturating_mul(n));
    check_fit(dtype, len_bytes, src)?;

    // Words, so that a typed view of the tensor is aligned.
    let num_words = len_bytes.div_ceil(size_of::<u64>());
    let mut words = bytemuck::try_zeroed_vec::<u64>(num_words)
        .map_err(|()| wire::Error::from(ErrorKind::OutOfMemory { len_bytes }))?;
    stream.download::<u8>(src, &mut bytemuck::cast_slice_mut(&mut words)[..len_bytes])?;
    let data = Tensor::from_vec(words, &[num_words])?.to_bytes()?.slice(..len_bytes);
    Ok(Tensor::from_bytes(dtype, shape, data)?)
}

/// Copies `src`, in C order, over all of `dst`, in its turn on `stream`. It may have any strides and
/// alignment, and can be dropped at once.
///
/// # Errors
///
/// If `dst` is not exactly as long as `src` ([`Buffer::slice`] takes a part), `src` is big-endian or
/// has a bool above 1, or the stream refuses.
pub fn upload_tensor(stream: &Stream, src: &Tensor, dst: &Buffer) -> Result<(), TensorCopyError> {
    check_fit(src.dtype(), src.len_bytes(), dst)?;
    if src.dtype().element() == Some(DType::Bool) {
        return Ok(stream.upload::<u8>(bytemuck::cast_slice(&src.bools()?), dst)?);
    }
    Ok(stream.upload::<u8>(&src.to_bytes()?, dst)?)
}

fn check_fit(dtype: WireDType, len_bytes: usize, buffer: &Buffer) -> Result<(), TensorCopyError> {
    if dtype.is_big_endian() {
        return Err(TensorCopyError::BigEndian { dtype });
    }
    let (expected_bytes, actual_bytes) = (len_bytes, buffer.len_bytes());
    if expected_bytes != actual_bytes {
        return Err(
            wire::Error::from(ErrorKind::DataLength { expected_bytes, actual_bytes }).into()
        );
    }
    Ok(())
}
