//! The crate's one error type.

use std::fmt::{self, Display};

use infermem_dtype::DType;
use serde::de::{Expected, Unexpected};

use crate::{Limit, WireDType};

/// The result of encoding, decoding or making a tensor.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a message or a tensor was refused, and where.
///
/// ```
/// use infermem_wire::{Bytes, Decoder, ErrorKind};
///
/// // An array of two, whose second element is a u16 cut short.
/// let frames = [Bytes::from_static(&[0x92, 0x01, 0xcd, 0x07])];
/// let error = Decoder::new().decode::<Vec<u16>>(&frames).unwrap_err();
/// assert_eq!(error.offset(), Some(2));
/// assert!(matches!(error.kind(), ErrorKind::Truncated { .. }));
/// ```
// Boxed so that the `Result` of every scalar read and write fits in registers.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Box<Located>);

#[derive(Clone, PartialEq, Eq)]
struct Located {
    kind: ErrorKind,
    offset: Option<usize>,
}

impl Error {
    /// The cause.
    pub fn kind(&self) -> &ErrorKind {
        &self.0.kind
    }

    /// Where the offending value starts, in bytes from the start of frame 0.
    ///
    /// `None` unless the error arose in reading that frame.
    pub fn offset(&self) -> Option<usize> {
        self.0.offset
    }

    /// Locates the error, unless a value nested deeper already has.
    #[cold]
    pub(crate) fn at(mut self, offset: usize) -> Self {
        self.0.offset.get_or_insert(offset);
        self
    }
}

/// The cause of an [`Error`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The message has no frame 0.
    #[error("the message has no frames")]
    NoFrames,
    /// Frame 0 ends inside a value, or is too short for the lengths that it declares.
    #[error("truncated: {needed_bytes} more bytes are needed and {available_bytes} are left")]
    #[non_exhaustive]
    Truncated {
        /// The least that would complete the value.
        needed_bytes: usize,
        /// What the frame has left for it.
        available_bytes: usize,
    },
    /// Frame 0 goes on after its one value.
    #[error("{len_bytes} bytes follow the value")]
    #[non_exhaustive]
    TrailingBytes {
        /// How many bytes are left over.
        len_bytes: usize,
    },
    /// A message was decoded as a [`Value`](crate::Value), which would have lost one of its frames.
    #[error("frame {index} belongs to no tensor: its dtype is unknown, or its length is wrong")]
    #[non_exhaustive]
    UnusedFrame {
        /// The frame.
        index: usize,
    },
    /// A value starts with `0xc1`, which msgpack never uses.
    #[error("0xc1 is not a msgpack value")]
    ReservedMarker,
    /// A string is not UTF-8.
    #[error("a string is not UTF-8 after its first {valid_bytes} bytes")]
    #[non_exhaustive]
    InvalidUtf8 {
        /// The length of the valid prefix.
        valid_bytes: usize,
    },
    /// One of the [`Limits`](crate::Limits), or a limit of the format, was passed.
    #[error("{limit} is limited to {max}, and this needs {actual}")]
    #[non_exhaustive]
    LimitExceeded {
        /// Which limit.
        limit: Limit,
        /// Its value.
        max: u64,
        /// How far the message had got when it was refused.
        actual: u64,
    },
    /// The value is well formed, but not what the target type takes.
    #[error("expected {expected}, found {found}")]
    #[non_exhaustive]
    Mismatch {
        /// What the target type takes.
        expected: String,
        /// What the message holds.
        found: String,
    },
    /// A struct lacks a field that is neither an `Option` nor `#[serde(default)]`.
    #[error("field `{name}` is missing and has no default")]
    #[non_exhaustive]
    MissingField {
        /// The field's name.
        name: &'static str,
    },
    /// A struct written as an array skips a field, which would shift the ones after it.
    #[error("a struct written as an array can only skip its last fields, not `{name}`")]
    #[non_exhaustive]
    SkippedField {
        /// The skipped field's name.
        name: &'static str,
    },
    /// A tensor's dtype is not one that this crate knows.
    #[error("unknown dtype {name:?}")]
    #[non_exhaustive]
    UnknownDType {
        /// The dtype as spelled, cut to 64 characters.
        name: String,
    },
    /// NumPy, and so the 0.8.4 dialect, has no such element type.
    #[error("{dtype} has no NumPy spelling")]
    #[non_exhaustive]
    NoNumpySpelling {
        /// The tensor's dtype.
        dtype: WireDType,
    },
    /// A tensor names a frame that does not exist, or frame 0.
    #[error("frame index {index} is not one of the message's {num_tensor_frames} tensor frames")]
    #[non_exhaustive]
    BadFrameIndex {
        /// The index on the wire.
        index: i128,
        /// How many frames follow frame 0.
        num_tensor_frames: usize,
    },
    /// A tensor's data is a handle for one of vLLM's out-of-band providers.
    #[error("the tensor's data is an out-of-band handle; decode it as a `Value` to read it")]
    OutOfBandTensor,
    /// A tensor has a negative dimension.
    #[error("dimension {dimension} is negative")]
    #[non_exhaustive]
    NegativeDimension {
        /// The dimension on the wire.
        dimension: i64,
    },
    /// A tensor's size in bytes does not fit in an `isize`.
    #[error("shape {shape:?} is too large to address")]
    #[non_exhaustive]
    ShapeOverflow {
        /// The shape.
        shape: Vec<usize>,
    },
    /// A tensor's data, or a buffer for it, has the wrong length.
    #[error("the dtype and shape need {expected_bytes} bytes, not {actual_bytes}")]
    DataLength {
        /// What the dtype and shape need.
        expected_bytes: usize,
        /// What was given.
        actual_bytes: usize,
    },
    /// A strided view reaches outside its storage.
    #[error("the view spans elements {first}..={last} of a storage that has {num_elements}")]
    #[non_exhaustive]
    ViewOutOfBounds {
        /// The lowest element that the view touches.
        first: i128,
        /// The highest.
        last: i128,
        /// The length of the storage.
        num_elements: usize,
    },
    /// Strides, axes or a range do not fit a tensor's shape.
    #[error("{request} does not fit shape {shape:?}")]
    #[non_exhaustive]
    InvalidView {
        /// What was asked for.
        request: String,
        /// The shape.
        shape: Vec<usize>,
    },
    /// A typed view asks for another element type than the tensor has.
    #[error("a tensor of {actual} cannot be read as {requested}")]
    #[non_exhaustive]
    DTypeMismatch {
        /// The type of the view.
        requested: DType,
        /// The tensor's dtype.
        actual: WireDType,
    },
    /// An element of a bool tensor is neither 0 nor 1.
    #[error("element {index} of a bool tensor is {byte}")]
    #[non_exhaustive]
    InvalidBool {
        /// The element's position in C order.
        index: usize,
        /// Its value.
        byte: u8,
    },
    /// There is no memory for a copy of a tensor.
    #[error("cannot allocate {len_bytes} bytes")]
    OutOfMemory {
        /// The size of the copy.
        len_bytes: usize,
    },
    /// An error from a `Serialize` or `Deserialize` implementation or an
    /// [`ExtCodec`](crate::ExtCodec).
    #[error("{0}")]
    Custom(String),
}

#[cold]
pub(crate) fn mismatch(expected: impl Display, found: impl Display) -> Error {
    ErrorKind::Mismatch { expected: expected.to_string(), found: found.to_string() }.into()
}

impl From<ErrorKind> for Error {
    #[cold]
    fn from(kind: ErrorKind) -> Self {
        Self(Box::new(Located { kind, offset: None }))
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.offset() {
            Some(offset) => write!(f, "at byte {offset}: {}", self.kind()),
            None => self.kind().fmt(f),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error").field("kind", self.kind()).field("offset", &self.offset()).finish()
    }
}

impl std::error::Error for Error {}

impl serde::ser::Error for Error {
    #[cold]
    fn custom<T: Display>(message: T) -> Self {
        ErrorKind::Custom(message.to_string()).into()
    }
}

impl serde::de::Error for Error {
    #[cold]
    fn custom<T: Display>(message: T) -> Self {
        ErrorKind::Custom(message.to_string()).into()
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        mismatch(expected, found)
    }

    fn invalid_value(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        mismatch(expected, found)
    }

    fn invalid_length(len: usize, expected: &dyn Expected) -> Self {
        mismatch(expected, format_args!("{len} elements"))
    }

    fn missing_field(name: &'static str) -> Self {
        ErrorKind::MissingField { name }.into()
    }
}
