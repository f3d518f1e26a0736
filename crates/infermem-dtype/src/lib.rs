//! Tensor element types and their Rust counterparts.
//!
//! [`DType`] names an element type at run time; [`Element`] ties a Rust type to it.
//!
//! ```
//! use infermem_dtype::{DType, Element, bf16};
//!
//! assert_eq!(bf16::DTYPE, DType::BF16);
//! assert_eq!(DType::BF16.size_in_bytes(), 2);
//! assert_eq!(DType::from_name("bfloat16"), Some(DType::BF16));
//! ```

#![forbid(unsafe_code)]

use std::fmt;

/// The version of bytemuck that an [`Element`] implements.
pub use bytemuck;
pub use half::{bf16, f16};

macro_rules! dtypes {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, $size:literal;)*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* $variant,)*
        }

        impl DType {
            /// Every element type.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The size of one element.
            pub const fn size_in_bytes(self) -> usize {
                match self {
                    $(Self::$variant => $size,)*
                }
            }

            /// The type's name as PyTorch spells it, such as `bfloat16`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// The type that has this [`name`](Self::name), if any.
            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    };
}

dtypes! {
    /// One byte that is 0 or 1.
    Bool = "bool", 1;
    /// 8-bit unsigned integer.
    U8 = "uint8", 1;
    /// 16-bit unsigned integer.
    U16 = "uint16", 2;
    /// 32-bit unsigned integer.
    U32 = "uint32", 4;
    /// 64-bit unsigned integer.
    U64 = "uint64", 8;
    /// 8-bit signed integer.
    I8 = "int8", 1;
    /// 16-bit signed integer.
    I16 = "int16", 2;
    /// 32-bit signed integer.
    I32 = "int32", 4;
    /// 64-bit signed integer.
    I64 = "int64", 8;
    /// Two 4-bit floats packed in a byte; the pair counts as one element.
    F4E2M1FnX2 = "float4_e2m1fn_x2", 1;
    /// 8-bit float with 4 exponent bits and no infinities.
    F8E4M3Fn = "float8_e4m3fn", 1;
    /// 8-bit float with 4 exponent bits, no infinities and no negative zero.
    F8E4M3Fnuz = "float8_e4m3fnuz", 1;
    /// 8-bit float with 5 exponent bits.
    F8E5M2 = "float8_e5m2", 1;
    /// 8-bit float with 5 exponent bits, no infinities and no negative zero.
    F8E5M2Fnuz = "float8_e5m2fnuz", 1;
    /// 8-bit power of two, the scale of the microscaling formats.
    F8E8M0Fnu = "float8_e8m0fnu", 1;
    /// IEEE 754 half precision.
    F16 = "float16", 2;
    /// The upper 16 bits of an `f32`.
    BF16 = "bfloat16", 2;
    /// IEEE 754 single precision.
    F32 = "float32", 4;
    /// IEEE 754 double precision.
    F64 = "float64", 8;
    /// Two `f32`: the real part, then the imaginary part.
    Complex64 = "complex64", 8;
    /// Two `f64`: the real part, then the imaginary part.
    Complex128 = "complex128", 16;
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A Rust type that holds one element of a [`DType`], and for which any bytes are a valid value.
///
/// `bool` is left out for that reason. Implement this for your own 8-bit float or complex type;
/// its size must be that of its `DTYPE`.
pub trait Element: bytemuck::Pod + Send + Sync {
    /// The element type that this Rust type stands for.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
        const _: () = assert!(size_of::<$rust>() == DType::$dtype.size_in_bytes());
    )*};
}

elements! {
    u8 => U8, u16 => U16, u32 => U32, u64 => U64,
    i8 => I8, i16 => I16, i32 => I32, i64 => I64,
    f16 => F16, bf16 => BF16, f32 => F32, f64 => F64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_leads_back_to_its_type() {
        for &dtype in DType::ALL {
            assert_eq!(DType::from_name(&dtype.to_string()), Some(dtype));
        }
    }

    #[test]
    fn public_types_are_send_sync_and_debug() {
        fn is_shareable<T: Send + Sync + fmt::Debug>() {}
        is_shareable::<(DType, bf16, f16)>();
    }

    #[test]
    fn an_unknown_name_is_none() {
        assert_eq!(DType::from_name("<f4"), None);
    }
}
