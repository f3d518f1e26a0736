//! Reading and writing Python's arrays in place.

#![expect(unsafe_code, reason = "it views memory that Python owns")]

use std::{marker::PhantomData, ops::Range, slice};

use pyo3::{
    buffer::{Element, PyBuffer, PyUntypedBuffer},
    exceptions::{PyTypeError, PyValueError},
    intern,
    prelude::*,
    types::{PyList, PyMemoryView, PyRange, PyTuple},
};

/// A view of anything with the buffer protocol, or of a torch tensor in host memory. The array
/// cannot be resized while the view lives.
pub fn view<'py>(array: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyMemoryView>> {
    PyMemoryView::from(array).or_else(|cause| {
        match array.getattr_opt(intern!(array.py(), "numpy"))? {
            Some(to_numpy) => PyMemoryView::from(&to_numpy.call0()?),
            None if cause.is_instance_of::<PyTypeError>(array.py()) => Err(PyTypeError::new_err(
                format!("expected an array, not {}", array.get_type().name()?),
            )),
            None => Err(cause),
        }
    })
}

/// PyO3 takes big-endian elements for native ones, so that is checked here.
fn typed<T: Element>(buffer: &PyUntypedBuffer) -> Option<&PyBuffer<T>> {
    let is_native = !matches!(buffer.format().to_bytes(), [b'>' | b'!', ..]);
    buffer.as_typed().ok().filter(|_| is_native)
}

/// Token ids that were given as a list or an array.
pub enum Tokens {
    Copied(Vec<u32>),
    /// Contiguous and aligned integers of 32 bits, none of them negative.
    InPlace(PyUntypedBuffer),
}

impl Tokens {
    pub fn read(tokens: &Bound<'_, PyAny>) -> PyResult<Self> {
        if tokens.is_instance_of::<PyList>()
            || tokens.is_instance_of::<PyTuple>()
            || tokens.is_instance_of::<PyRange>()
        {
            check_len(tokens.len()?)?;
            let ids = tokens.try_iter()?.map(|id| token_id(id?.extract::<i64>()?.into()));
            return ids.collect::<PyResult<_>>().map(Self::Copied);
        }
        let py = tokens.py();
        let buffer = match PyUntypedBuffer::get(tokens) {
            Ok(buffer) => buffer,
            Err(_) => PyUntypedBuffer::get(view(tokens)?.as_any())?,
        };
        check_len(buffer.item_count())?;
        if buffer.dimensions() != 1 {
            let shape = buffer.shape();
            return Err(PyValueError::new_err(format!(
                "tokens have the shape {shape:?}, not one axis"
            )));
        }
        let is_signed = typed::<i32>(&buffer).is_some();
        if (is_signed || typed::<u32>(&buffer).is_some()) && buffer.is_c_contiguous() {
            let tokens = Self::InPlace(buffer);
            if is_signed && tokens.ids().iter().fold(0, |all, id| all | id).cast_signed() < 0 {
                tokens
                    .ids()
                    .iter()
                    .try_for_each(|id| token_id(id.cast_signed().into()).map(drop))?;
            }
            return Ok(tokens);
        }
        let copied = copy::<i64>(py, &buffer)
            .or_else(|| copy::<u64>(py, &buffer))
            .or_else(|| copy::<i32>(py, &buffer))
            .or_else(|| copy::<u32>(py, &buffer))
            .or_else(|| copy::<u16>(py, &buffer));
        copied.unwrap_or_else(|| {
            let format = buffer.format();
            Err(PyTypeError::new_err(format!(
                "tokens must be aligned native integers such as int32 or int64, not the format {format:?}"
            )))
        }).map(Self::Copied)
    }

    pub fn ids(&self) -> &[u32] {
        match self {
            Self::Copied(ids) => ids,
            Self::InPlace(buffer) if buffer.item_count() == 0 => &[],
            // SAFETY: `read` checked the type, the alignment and that there are no gaps, and the
            // buffer keeps the memory in place. Callers hold the GIL and run no Python meanwhile.
            Self::InPlace(buffer) => unsafe {
                slice::from_raw_parts(buffer.buf_ptr().cast(), buffer.item_count())
            },
        }
    }
}

/// A range or a broadcast array can be far longer than there is memory to copy it to.
fn check_len(num_tokens: usize) -> PyResult<()> {
    match num_tokens {
        0..=infermem::kv::MAX_SEQUENCE_TOKENS => Ok(()),
        _ => Err(PyValueError::new_err(format!("{num_tokens} tokens are too many"))),
    }
}

fn token_id(id: i128) -> PyResult<u32> {
    id.try_into()
        .map_err(|_| PyValueError::new_err(format!("the token id {id} is not from 0 to 2**32 - 1")))
}

fn copy<T: Element + Into<i128>>(
    py: Python<'_>,
    buffer: &PyUntypedBuffer,
) -> Option<PyResult<Vec<u32>>> {
    let ids = typed::<T>(buffer)?;
    Some(ids.to_vec(py).and_then(|ids| ids.into_iter().map(|id| token_id(id.into())).collect()))
}

/// An array that `prepare` fills.
pub struct Output<T: Element>(PyUntypedBuffer, PhantomData<T>);

/// The integers that metadata is made of. Any bits are a valid value.
pub trait Integer: Element {
    /// What NumPy calls the types that are written as this one.
    const NAMES: &str;

    fn is_type_of(buffer: &PyUntypedBuffer) -> bool {
        typed::<Self>(buffer).is_some()
    }
}

impl Integer for i64 {
    const NAMES: &str = "int64";
}

impl Integer for i32 {
    const NAMES: &str = "int32 or uint32";

    fn is_type_of(buffer: &PyUntypedBuffer) -> bool {
        typed::<i32>(buffer).is_some() || typed::<u32>(buffer).is_some()
    }
}

impl Integer for u8 {
    const NAMES: &str = "uint8 or bool";

    fn is_type_of(buffer: &PyUntypedBuffer) -> bool {
        typed::<u8>(buffer).is_some() || buffer.format() == c"?"
    }
}

impl<T: Integer> Output<T> {
    pub fn new(name: &str, array: &Bound<'_, PyAny>, num_axes: usize) -> PyResult<Self> {
        let buffer = PyUntypedBuffer::get(view(array)?.as_any())?;
        if !T::is_type_of(&buffer) {
            let (names, format) = (T::NAMES, buffer.format());
            return Err(PyTypeError::new_err(format!(
                "{name} must be {names}, not the format {format:?}"
            )));
        }
        let fault = if buffer.readonly() {
            "is read-only".into()
        } else if !buffer.is_c_contiguous() {
            "is not contiguous".into()
        } else if buffer.dimensions() != num_axes {
            format!("has {} axes, not {num_axes}", buffer.dimensions())
        } else {
            return Ok(Self(buffer, PhantomData));
        };
        Err(PyValueError::new_err(format!("{name} {fault}")))
    }

    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    pub fn addresses(&self) -> Range<usize> {
        self.0.buf_ptr().addr()..self.0.buf_ptr().addr() + self.0.len_bytes()
    }

    /// # Safety
    ///
    /// Nothing else reads or writes its [`addresses`](Self::addresses) while the slice lives.
    #[expect(clippy::mut_from_ref, reason = "the memory is Python's, and not part of `self`")]
    pub unsafe fn slice(&self) -> &mut [T] {
        if self.0.item_count() == 0 {
            return &mut [];
        }
        // SAFETY: `new` checked that these are writable, aligned and contiguous elements of this
        // size, and the buffer keeps them in place. The caller promises to be their only user.
        unsafe { slice::from_raw_parts_mut(self.0.buf_ptr().cast(), self.0.item_count()) }
    }
}
