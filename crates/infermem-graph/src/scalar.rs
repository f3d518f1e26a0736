//! Arguments that are passed by value.

use crate::host::Slot;
use crate::{ArgError, ArgKind, Args, FromArg};

macro_rules! scalars {
    ($($variant:ident($type:ident)),*) => {
        /// An argument that is passed by value. Its type is fixed when it is recorded.
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Scalar {
            $(#[doc = concat!("A [`", stringify!($type), "`].")] $variant($type),)*
        }

        impl Scalar {
            /// The name of its Rust type.
            pub fn type_name(self) -> &'static str {
                match self {
                    $(Self::$variant(_) => stringify!($type),)*
                }
            }

            #[cfg(feature = "cuda")]
            pub(crate) fn as_bytes(&self) -> &[u8] {
                match self {
                    $(Self::$variant(value) => bytemuck::bytes_of(value),)*
                }
            }

            /// Whether a kernel could not tell the two apart.
            #[inline]
            pub(crate) fn has_same_bits(self, other: Self) -> bool {
                match (self, other) {
                    (Self::F32(a), Self::F32(b)) => a.to_bits() == b.to_bits(),
                    (Self::F64(a), Self::F64(b)) => a.to_bits() == b.to_bits(),
                    _ => self == other,
                }
            }
        }

        $(
            impl From<$type> for Scalar {
                fn from(value: $type) -> Self {
                    Self::$variant(value)
                }
            }

            impl FromArg<'_> for $type {
                #[inline]
                fn from_arg(args: &Args<'_>, position: usize) -> Result<Self, ArgError> {
                    match args.raw(position)? {
                        Slot::Scalar(Scalar::$variant(value)) => Ok(value),
                        other => Err(ArgError::WrongKind {
                            position,
                            recorded: other.kind(),
                            wanted: ArgKind::Scalar(stringify!($type)),
                        }),
                    }
                }
            }
        )*
    };
}

scalars!(
    Bool(bool),
    I8(i8),
    U8(u8),
    I16(i16),
    U16(u16),
    I32(i32),
    U32(u32),
    I64(i64),
    U64(u64),
    Usize(usize),
    F32(f32),
    F64(f64)
);
