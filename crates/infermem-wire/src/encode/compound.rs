//! Arrays, maps and structs while they are being written.

use serde::ser::{self, Serialize};

use super::serializer::Serializer;
use super::write::Container;
use crate::error::{Error, ErrorKind, Result};

/// An open array or map. Its elements are counted, and its header is corrected at the end if the
/// length was unknown, as with `#[serde(flatten)]`, or wrong.
pub(super) struct Compound<'s, 'e> {
    serializer: &'s mut Serializer<'e>,
    container: Container,
    start: usize,
    declared: usize,
    written: usize,
}

impl<'s, 'e> Compound<'s, 'e> {
    #[inline(always)]
    pub(super) fn open(
        serializer: &'s mut Serializer<'e>,
        container: Container,
        declared: usize,
    ) -> Result<Self> {
        serializer.depth.enter()?;
        let start = serializer.out.position();
        serializer.out.container(container, declared)?;
        Ok(Self { serializer, container, start, declared, written: 0 })
    }

    #[inline(always)]
    fn element<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        self.written += 1;
        self.serializer.check_header()?;
        value.serialize(&mut *self.serializer)
    }

    #[inline(always)]
    fn close(&mut self) -> Result<()> {
        let Self { ref mut serializer, container, start, declared, written } = *self;
        serializer.depth.leave();
        if written == declared {
            return Ok(());
        }
        serializer.out.correct_container(container, start, declared, written)
    }

    /// Also closes the map of one entry that names the variant.
    #[inline(always)]
    fn close_variant(&mut self) -> Result<()> {
        self.serializer.depth.leave();
        self.close()
    }
}

macro_rules! arrays {
    ($($trait:ident: $method:ident, $close:ident;)*) => {$(
        impl ser::$trait for Compound<'_, '_> {
            type Ok = ();
            type Error = Error;

            #[inline(always)]
            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
                self.element(value)
            }

            #[inline(always)]
            fn end(mut self) -> Result<()> {
                self.$close()
            }
        }
    )*};
}

arrays! {
    SerializeSeq: serialize_element, close;
    SerializeTuple: serialize_element, close;
    SerializeTupleStruct: serialize_field, close;
    SerializeTupleVariant: serialize_field, close_variant;
}

impl ser::SerializeMap for Compound<'_, '_> {
    type Ok = ();
    type Error = Error;

    #[inline]
    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<()> {
        self.element(key)
    }

    #[inline]
    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        value.serialize(&mut *self.serializer)
    }

    #[inline]
    fn end(mut self) -> Result<()> {
        self.close()
    }
}

/// An open struct.
pub(super) struct Fields<'s, 'e> {
    compound: Compound<'s, 'e>,
    first_skipped: Option<&'static str>,
    num_skipped: usize,
}

impl<'s, 'e> Fields<'s, 'e> {
    #[inline(always)]
    pub(super) fn open(
        serializer: &'s mut Serializer<'e>,
        as_array: bool,
        len: usize,
    ) -> Result<Self> {
        let container = if as_array { Container::Array } else { Container::Map };
        Ok(Self {
            compound: Compound::open(serializer, container, len)?,
            first_skipped: None,
            num_skipped: 0,
        })
    }
}

macro_rules! structs {
    ($($trait:ident: $close:ident;)*) => {$(
        impl ser::$trait for Fields<'_, '_> {
            type Ok = ();
            type Error = Error;

            #[inline(always)]
            fn serialize_field<T: Serialize + ?Sized>(
                &mut self,
                name: &'static str,
                value: &T,
            ) -> Result<()> {
                match (self.compound.container, self.first_skipped) {
                    (Container::Map, _) => self.compound.serializer.out.str(name)?,
                    (Container::Array, None) => {}
                    (Container::Array, Some(name)) => {
                        return Err(ErrorKind::SkippedField { name }.into());
                    }
                }
                self.compound.element(value)
            }

            #[inline(always)]
            fn skip_field(&mut self, name: &'static str) -> Result<()> {
                self.first_skipped.get_or_insert(name);
                self.num_skipped += 1;
                Ok(())
            }

            #[inline(always)]
            fn end(mut self) -> Result<()> {
                self.compound.$close()?;
                // vLLM picks the header's form before it leaves fields out.
                if self.num_skipped > 0 && self.compound.written + self.num_skipped >= 16 {
                    self.compound.serializer.out.widen_map(self.compound.start);
                }
                Ok(())
            }
        }
    )*};
}

structs! {
    SerializeStruct: close;
    SerializeStructVariant: close_variant;
}
