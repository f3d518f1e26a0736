//! Buffers that know their element type.

use std::marker::PhantomData;
use std::ops::{Deref, RangeBounds};

use infermem_dtype::Element;

use crate::buffer::{len_as, resolve};
use crate::error::checked_size;
use crate::{Buffer, Device, Result, Stream};

impl Device {
    /// Allocates `len` elements of the device's own memory.
    pub fn alloc_typed<T: Element>(&self, len: usize, label: &str) -> Result<TypedBuffer<T>> {
        TypedBuffer::new(self.alloc(checked_size(len, size_of::<T>())?, label)?)
    }
}

impl Buffer {
    /// The same memory as elements of `T`, if it is aligned and holds a whole number of them.
    pub fn typed<T: Element>(&self) -> Result<TypedBuffer<T>> {
        TypedBuffer::new(self.clone())
    }
}

/// A [`Buffer`] of whole, aligned elements. It dereferences to that buffer.
///
/// ```
/// use infermem_device::{Device, StreamMode};
///
/// let device = Device::host();
/// let stream = device.stream(StreamMode::Inline)?;
/// let ids = device.alloc_typed::<i32>(4, "ids")?;
/// ids.slice(1..)?.upload(&stream, &[7, 8])?;
/// assert_eq!(ids.to_vec(&stream)?, [0, 7, 8, 0]);
/// # Ok::<_, infermem_device::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct TypedBuffer<T> {
    buffer: Buffer,
    element: PhantomData<T>,
}

impl<T: Element> TypedBuffer<T> {
    fn new(buffer: Buffer) -> Result<Self> {
        len_as::<T>(buffer.address(), buffer.len_bytes())?;
        Ok(Self { buffer, element: PhantomData })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.buffer.len_bytes() / size_of::<T>()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A range of its elements. This allocates nothing.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = resolve(range, self.len())?;
        Self::new(self.buffer.slice(range.start * size_of::<T>()..range.end * size_of::<T>())?)
    }

    /// [`Stream::upload`], with the element type checked.
    pub fn upload(&self, stream: &Stream, src: &[T]) -> Result<()> {
        stream.upload(src, &self.buffer)
    }

    /// [`Stream::download`], with the element type checked.
    pub fn download(&self, stream: &Stream, dst: &mut [T]) -> Result<()> {
        stream.download(&self.buffer, dst)
    }

    /// Waits for the stream, and returns a copy of every element.
    pub fn to_vec(&self, stream: &Stream) -> Result<Vec<T>> {
        let mut elements = vec![T::zeroed(); self.len()];
        self.download(stream, &mut elements)?;
        Ok(elements)
    }

    /// [`Buffer::map`], with the element type known.
    pub fn map<R>(&self, work: impl FnOnce(&[T]) -> R) -> Result<R> {
        self.buffer.map(work)
    }

    /// [`Buffer::map_mut`], with the element type known.
    pub fn map_mut<R>(&self, work: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        self.buffer.map_mut(work)
    }
}

impl<T> Deref for TypedBuffer<T> {
    type Target = Buffer;

    fn deref(&self) -> &Buffer {
        &self.buffer
    }
}

impl<T> From<TypedBuffer<T>> for Buffer {
    fn from(typed: TypedBuffer<T>) -> Self {
        typed.buffer
    }
}
