//! Element types as they are spelled on the wire.

use std::fmt;
use std::str::FromStr;

use infermem_dtype::DType;

use crate::error::{Error, ErrorKind, Result};

/// A tensor's element type together with its spelling: PyTorch's `float32` or NumPy's `<f4`.
///
/// vLLM takes one spelling for a `torch.Tensor` field and the other for an `np.ndarray` field, so a
/// tensor remembers which it came in. Types with no [`DType`], such as NumPy's strings, travel as
/// bytes.
///
/// ```
/// use infermem_wire::{DType, WireDType};
///
/// let big_endian: WireDType = ">f4".parse()?;
/// assert_eq!(big_endian.element(), Some(DType::F32));
/// assert_eq!(WireDType::from(DType::F32).to_numpy()?.to_string(), "<f4");
/// assert_eq!("<U3".parse::<WireDType>()?.size_in_bytes(), 12);
/// # Ok::<(), infermem_wire::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct WireDType(Spelling);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Spelling {
    Torch(DType),
    /// An index into `OPAQUE_TORCH`.
    OpaqueTorch(u8),
    /// `row` is an index into `NUMPY`.
    Numpy {
        row: u8,
        big_endian: bool,
    },
    ByteString {
        len: u32,
    },
    Unicode {
        len: u32,
        big_endian: bool,
    },
}

/// PyTorch types that are carried as bytes, with their sizes.
const OPAQUE_TORCH: [(&str, usize); 1] = [("complex32", 4)];

/// Each type that NumPy has, in its little-endian and its big-endian spelling.
const NUMPY: [(DType, [&str; 2]); 14] = [
    (DType::I32, ["<i4", ">i4"]),
    (DType::F32, ["<f4", ">f4"]),
    (DType::I64, ["<i8", ">i8"]),
    (DType::F64, ["<f8", ">f8"]),
    (DType::F16, ["<f2", ">f2"]),
    (DType::I16, ["<i2", ">i2"]),
    (DType::U16, ["<u2", ">u2"]),
    (DType::U32, ["<u4", ">u4"]),
    (DType::U64, ["<u8", ">u8"]),
    (DType::Bool, ["|b1", "|b1"]),
    (DType::U8, ["|u1", "|u1"]),
    (DType::I8, ["|i1", "|i1"]),
    (DType::Complex64, ["<c8", ">c8"]),
    (DType::Complex128, ["<c16", ">c16"]),
];

impl WireDType {
    /// The element type, if [`DType`] has it.
    #[inline]
    pub fn element(self) -> Option<DType> {
        match self.0 {
            Spelling::Torch(dtype) => Some(dtype),
            Spelling::Numpy { row, .. } => Some(NUMPY[usize::from(row)].0),
            _ => None,
        }
    }

    /// The size of one element, which is never 0.
    #[inline(always)]
    pub fn size_in_bytes(self) -> usize {
        match self.0 {
            Spelling::Torch(dtype) => dtype.size_in_bytes(),
            Spelling::OpaqueTorch(row) => OPAQUE_TORCH[usize::from(row)].1,
            Spelling::Numpy { row, .. } => NUMPY[usize::from(row)].0.size_in_bytes(),
            Spelling::ByteString { len } => len as usize,
            Spelling::Unicode { len, .. } => len as usize * 4,
        }
    }

    /// Whether this is NumPy's spelling and not PyTorch's.
    #[inline]
    pub fn is_numpy(self) -> bool {
        !matches!(self.0, Spelling::Torch(_) | Spelling::OpaqueTorch(_))
    }

    /// Whether the most significant byte of each number comes first.
    pub fn is_big_endian(self) -> bool {
        matches!(
            self.0,
            Spelling::Numpy { big_endian: true, .. } | Spelling::Unicode { big_endian: true, .. }
        )
    }

    /// The same type in NumPy's spelling.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::NoNumpySpelling`] for `bfloat16` and the 8-bit and 4-bit floats.
    pub fn to_numpy(self) -> Result<Self> {
        if self.is_numpy() {
            return Ok(self);
        }
        match NUMPY.iter().position(|&(dtype, _)| Some(dtype) == self.element()) {
            Some(row) => Ok(Self(Spelling::Numpy { row: row as u8, big_endian: false })),
            None => Err(ErrorKind::NoNumpySpelling { dtype: self }.into()),
        }
    }

    /// The spelling, unless it has a length in it and must be formatted.
    #[inline]
    pub(crate) fn static_name(self) -> Option<&'static str> {
        match self.0 {
            Spelling::Torch(dtype) => Some(dtype.name()),
            Spelling::OpaqueTorch(row) => Some(OPAQUE_TORCH[usize::from(row)].0),
            Spelling::Numpy { row, big_endian } => {
                Some(NUMPY[usize::from(row)].1[usize::from(big_endian)])
            }
            Spelling::ByteString { .. } | Spelling::Unicode { .. } => None,
        }
    }

    /// Accepts only what `Display` writes, so that every dtype re-encodes to the same bytes.
    #[inline(always)]
    pub(crate) fn from_name(name: &[u8]) -> Option<Self> {
        // The many small arrays of a message are NumPy's, and this unrolls into a `match`.
        match NUMPY.iter().position(|(_, [little_endian, _])| little_endian.as_bytes() == name) {
            Some(row) => Some(Self(Spelling::Numpy { row: row as u8, big_endian: false })),
            None => Self::other_spelling(name).map(Self),
        }
    }

    fn other_spelling(name: &[u8]) -> Option<Spelling> {
        Some(match *name {
            [b'|', b'S', ref digits @ ..] => Spelling::ByteString { len: string_len(digits)? },
            [order @ (b'<' | b'>'), b'U', ref digits @ ..] => {
                Spelling::Unicode { len: string_len(digits)?, big_endian: order == b'>' }
            }
            [b'>', ..] => {
                let row = NUMPY.iter().position(|(_, [_, known])| known.as_bytes() == name)?;
                Spelling::Numpy { row: row as u8, big_endian: true }
            }
            _ => {
                let name = str::from_utf8(name).ok()?;
                match DType::from_name(name) {
                    Some(dtype) => Spelling::Torch(dtype),
                    None => Spelling::OpaqueTorch(
                        OPAQUE_TORCH.iter().position(|&(known, _)| known == name)? as u8,
                    ),
                }
            }
        })
    }

    #[cold]
    pub(crate) fn unknown(name: &[u8]) -> Error {
        let name = String::from_utf8_lossy(&name[..name.len().min(256)]).chars().take(64).collect();
        ErrorKind::UnknownDType { name }.into()
    }
}

/// At most eight digits, so that the size in bytes fits any `usize`.
fn string_len(digits: &[u8]) -> Option<u32> {
    let canonical = matches!(digits, [b'1'..=b'9', ..]) && digits.len() <= 8;
    canonical.then(|| str::from_utf8(digits).ok()?.parse().ok())?
}

/// PyTorch's spelling.
impl From<DType> for WireDType {
    fn from(dtype: DType) -> Self {
        Self(Spelling::Torch(dtype))
    }
}

impl FromStr for WireDType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::from_name(name.as_bytes()).ok_or_else(|| Self::unknown(name.as_bytes()))
    }
}

impl fmt::Display for WireDType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Spelling::ByteString { len } => write!(f, "|S{len}"),
            Spelling::Unicode { len, big_endian: false } => write!(f, "<U{len}"),
            Spelling::Unicode { len, big_endian: true } => write!(f, ">U{len}"),
            _ => f.write_str(self.static_name().unwrap_or_default()),
        }
    }
}

impl fmt::Debug for WireDType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
