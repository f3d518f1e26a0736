//! The arguments of a launch.

use std::fmt;
use std::sync::Arc;

use infermem_device::{Access, Buffer};

use crate::{Intermediate, Scalar};

/// The most arguments that one launch may have.
pub const MAX_ARGS: usize = 64;

/// One argument of a launch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Arg {
    /// A buffer, and whether the kernel writes it.
    Buffer(Buffer, Access),
    /// Memory that has no place yet. A back end sees the buffer that it became.
    Intermediate(Intermediate, Access),
    /// A value.
    Scalar(Scalar),
    /// A struct that is passed by value.
    Bytes(Arc<[u8]>),
}

impl Arg {
    /// What kind of argument it is.
    pub fn kind(&self) -> ArgKind {
        match self {
            Self::Buffer(..) | Self::Intermediate(..) => ArgKind::Buffer,
            Self::Scalar(scalar) => ArgKind::Scalar(scalar.type_name()),
            Self::Bytes(bytes) => ArgKind::Bytes(bytes.len()),
        }
    }

    /// Its buffer and access, if it is a buffer.
    #[inline]
    pub fn as_buffer(&self) -> Option<(&Buffer, Access)> {
        match self {
            Self::Buffer(buffer, access) => Some((buffer, *access)),
            _ => None,
        }
    }

    /// Whether the two share a byte that one of them writes.
    #[inline]
    pub(crate) fn conflicts_with(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Buffer(_, Access::Read), Self::Buffer(_, Access::Read)) => false,
            (Self::Buffer(buffer, _), Self::Buffer(other, _)) => buffer.overlaps(other),
            _ => false,
        }
    }
}

/// The kind of an argument, which no update can change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ArgKind {
    /// A buffer.
    Buffer,
    /// A scalar of the Rust type with this name.
    Scalar(&'static str),
    /// A struct of this many bytes.
    Bytes(usize),
}

impl fmt::Display for ArgKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Buffer => f.write_str("a buffer"),
            Self::Scalar(type_name) => write!(f, "a scalar of type {type_name}"),
            Self::Bytes(len_bytes) => write!(f, "a struct of {len_bytes} bytes"),
        }
    }
}
