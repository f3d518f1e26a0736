//! Questions about an address. A wrong guess is never a violation: that is what they are for.

#![allow(unsafe_code)]

use std::ffi::c_void;

use crate::call::{Call, out};
use crate::error::{INVALID_VALUE, Result, failure, misuse};
use crate::memory::{Kind, Region};
use crate::types::*;

/// The ordinal given for memory on no device.
const NO_ORDINAL: i32 = -2;

impl Call {
    pub fn known(&self, address: usize) -> Result<(usize, &Region)> {
        self.region_at(address)
            .filter(|(_, region)| !region.free_is_queued)
            .ok_or(failure(INVALID_VALUE))
    }

    pub fn known_host(&self, address: usize) -> Result<&Region> {
        let (_, region) = self.known(address)?;
        if region.kind.is_host() { Ok(region) } else { Err(failure(INVALID_VALUE)) }
    }

    /// Writes one attribute of an address. A lenient query gives blanks where a strict one fails.
    ///
    /// # Safety
    ///
    /// `data` is null or has room for the attribute's type.
    pub unsafe fn pointer_attribute(
        &self,
        data: *mut c_void,
        attribute: u32,
        address: usize,
        lenient: bool,
    ) -> Result {
        let found = if lenient { self.known(address).ok() } else { Some(self.known(address)?) };
        let region = found.map(|(_, region)| region);
        // A mapping's range is the reservation around it.
        let (start, bytes) = match (found, self.reservation_at(address)) {
            (Some(_), Some(reservation)) => reservation,
            (found, _) => found.map_or((0, 0), |(start, region)| (start, region.bytes)),
        };
        let is = |test: fn(Kind) -> bool| region.is_some_and(|region| test(region.kind));
        // SAFETY: each arm writes the type that the header gives for its attribute. It calls the
        // last two booleans, and the real driver writes at least one byte of them.
        unsafe {
            let word = |value: usize| out(data.cast())?.set(value);
            let int = |value: u32| out(data.cast())?.set(value);
            match attribute {
                CU_POINTER_ATTRIBUTE_CONTEXT => word(region.and_then(|r| r.context).unwrap_or(0)),
                CU_POINTER_ATTRIBUTE_MEMORY_TYPE if region.is_none() => int(0),
                CU_POINTER_ATTRIBUTE_MEMORY_TYPE if is(Kind::is_host) => int(CU_MEMORYTYPE_HOST),
                CU_POINTER_ATTRIBUTE_MEMORY_TYPE => int(CU_MEMORYTYPE_DEVICE),
                CU_POINTER_ATTRIBUTE_DEVICE_POINTER => word(region.map_or(0, |_| address)),
                CU_POINTER_ATTRIBUTE_HOST_POINTER if is(Kind::host_can_read) => word(address),
                CU_POINTER_ATTRIBUTE_HOST_POINTER if lenient => word(0),
                CU_POINTER_ATTRIBUTE_HOST_POINTER => Err(failure(INVALID_VALUE)),
                CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL => {
                    int(region.map_or(NO_ORDINAL, |r| r.device) as u32)
                }
                CU_POINTER_ATTRIBUTE_RANGE_START_ADDR => word(start),
                CU_POINTER_ATTRIBUTE_RANGE_SIZE => word(bytes),
                CU_POINTER_ATTRIBUTE_IS_MANAGED => {
                    out(data.cast())?.set(is(|kind| kind == Kind::Managed))
                }
                CU_POINTER_ATTRIBUTE_MAPPED => out(data.cast())?.set(region.is_some()),
                _ => Err(misuse(INVALID_VALUE, format!("attribute {attribute} is not simulated"))),
            }
        }
    }
}
