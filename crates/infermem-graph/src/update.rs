//! Changes to recorded launches.

use std::sync::Arc;
use std::{mem, ptr};

use infermem_device::Buffer;

use crate::{Arg, ArgKind, Dims, Error, Launch, Result, Scalar};

#[derive(Clone, Debug)]
pub(crate) enum Value {
    Scalar { position: usize, scalar: Scalar },
    Buffer { position: usize, buffer: Buffer },
    Bytes { position: usize, bytes: Arc<[u8]> },
    Dims(Dims),
}

impl Value {
    /// The argument that it is for, unless it is the dimensions.
    #[inline]
    pub(crate) fn position(&self) -> Option<usize> {
        match *self {
            Self::Scalar { position, .. }
            | Self::Buffer { position, .. }
            | Self::Bytes { position, .. } => Some(position),
            Self::Dims(_) => None,
        }
    }

    /// Whether `launch`, which it fits, has this very value.
    #[inline]
    pub(crate) fn is_in<K>(&self, launch: &Launch<K>) -> bool {
        match (self, self.position().map(|position| &launch.args[position])) {
            (Self::Scalar { scalar, .. }, Some(Arg::Scalar(own))) => scalar.has_same_bits(*own),
            (Self::Bytes { bytes, .. }, Some(Arg::Bytes(own))) => bytes == own,
            // The same addresses under another owner are a change: the graph must hold that owner.
            (Self::Buffer { buffer, .. }, Some(Arg::Buffer(own, _))) => {
                (buffer.address(), buffer.len_bytes()) == (own.address(), own.len_bytes())
                    && ptr::eq(buffer.allocation(), own.allocation())
            }
            (Self::Dims(dims), _) => *dims == launch.dims,
            _ => false,
        }
    }
}

/// A new value for one part of a recorded launch. It lasts until it is updated again.
///
/// `launch` is an index into the recorded list, and `position` an index into that launch's
/// arguments.
#[derive(Clone, Debug)]
#[must_use]
pub struct Update {
    pub(crate) launch: usize,
    pub(crate) value: Value,
}

impl Update {
    /// Sets a scalar, which must have the recorded type.
    pub fn scalar(launch: usize, position: usize, value: impl Into<Scalar>) -> Self {
        Self { launch, value: Value::Scalar { position, scalar: value.into() } }
    }

    /// Rebinds a buffer, which must be at least as long as the recorded one. It is read or written
    /// as that one was.
    pub fn buffer(launch: usize, position: usize, buffer: &Buffer) -> Self {
        Self { launch, value: Value::Buffer { position, buffer: buffer.clone() } }
    }

    /// Sets a struct, which must have the recorded size. An `Arc` is taken without allocating.
    pub fn bytes(launch: usize, position: usize, bytes: impl Into<Arc<[u8]>>) -> Self {
        Self { launch, value: Value::Bytes { position, bytes: bytes.into() } }
    }

    /// Sets the launch dimensions.
    pub fn dims(launch: usize, dims: Dims) -> Self {
        Self { launch, value: Value::Dims(dims) }
    }

    /// Exchanges this value with the one in `target`, so that doing it again undoes it.
    #[inline]
    pub(crate) fn swap<K>(&mut self, target: &mut Launch<K>) -> Result<()> {
        let (launch, num_args) = (self.launch, target.args.len());
        let (position, value) = match &mut self.value {
            Value::Dims(dims) => {
                mem::swap(dims, &mut target.dims);
                return Ok(());
            }
            value @ &mut (Value::Scalar { position, .. }
            | Value::Buffer { position, .. }
            | Value::Bytes { position, .. }) => (position, value),
        };
        let Some(arg) = target.args.get_mut(position) else {
            return Err(Error::NoSuchArg { launch, position, num_args });
        };
        match (value, arg) {
            (Value::Buffer { buffer, .. }, Arg::Buffer(old, _)) => mem::swap(buffer, old),
            (Value::Scalar { scalar, .. }, Arg::Scalar(old))
                if mem::discriminant(scalar) == mem::discriminant(old) =>
            {
                mem::swap(scalar, old);
            }
            (Value::Bytes { bytes, .. }, Arg::Bytes(old)) if bytes.len() == old.len() => {
                mem::swap(bytes, old);
            }
            (value, arg) => {
                let given = match value {
                    Value::Bytes { bytes, .. } => ArgKind::Bytes(bytes.len()),
                    Value::Scalar { scalar, .. } => ArgKind::Scalar(scalar.type_name()),
                    _ => ArgKind::Buffer,
                };
                return Err(Error::WrongKind { launch, position, recorded: arg.kind(), given });
            }
        }
        Ok(())
    }
}
