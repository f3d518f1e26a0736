//! What the codec asks of the allocator.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use infermem_wire::{Bytes, Decoder, Encoder, ErrorKind, Limit, Tensor, Value};
use serde::Deserialize;

use crate::{counting, exceeded, limits_with};

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

thread_local!(static ALLOCATED_BYTES: Cell<usize> = const { Cell::new(0) });

// SAFETY: every call goes to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED_BYTES.set(ALLOCATED_BYTES.get().wrapping_add(layout.size()));
        // SAFETY: the caller's contract is `System`'s.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `pointer` came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

pub fn allocated_bytes<T>(work: impl FnOnce() -> T) -> (usize, T) {
    let before = ALLOCATED_BYTES.get();
    let result = work();
    (ALLOCATED_BYTES.get().wrapping_sub(before), result)
}

#[test]
fn a_huge_declared_length_allocates_nothing_for_itself() {
    // An array, a map, a string, a binary and an ext value of 2^32 - 1.
    for marker in [0xdd, 0xdf, 0xdb, 0xc6, 0xc9] {
        let frames = [Bytes::from(vec![marker, 0xff, 0xff, 0xff, 0xff, 0x00])];
        let (bytes, error) = allocated_bytes(|| {
            Decoder::new().decode::<Vec<u64>>(&frames).unwrap_err();
            Decoder::new().decode::<String>(&frames).unwrap_err();
            Decoder::new().decode::<Value>(&frames).unwrap_err()
        });
        assert!(matches!(error.kind(), ErrorKind::Truncated { .. }), "{error}");
        assert!(bytes < 1024, "{bytes} bytes for marker {marker:#x}");
    }
}

#[test]
fn nested_arrays_cannot_all_reserve_for_the_same_input() {
    #[derive(Debug, Deserialize)]
    struct Tree(#[expect(dead_code)] Vec<Tree>);

    // A hundred levels that each declare 4,096 elements, and input enough for one of them.
    let frames = [Bytes::from([[0xdc, 0x10, 0x00].repeat(100), vec![0x90; 4096]].concat())];
    let (bytes, error) = allocated_bytes(|| Decoder::new().decode::<Tree>(&frames).unwrap_err());
    assert!(matches!(error.kind(), ErrorKind::Truncated { .. }), "{error}");
    assert!(bytes <= frames[0].len() * size_of::<Tree>(), "{bytes} bytes");
}

#[test]
fn a_round_trip_allocates_nothing_in_proportion_to_its_tensors() {
    let value = (counting(&[512, 512]), counting(&[512, 512]).permute(&[1, 0]).unwrap());
    let mut encoder = Encoder::new();
    let mut buffer = encoder.encode(&value).unwrap().into_buffer().unwrap();
    let (bytes, decoded) = allocated_bytes(|| {
        let message = encoder.encode_into(&value, &mut buffer).unwrap();
        Decoder::new().decode::<(Tensor, Tensor)>(&message).unwrap()
    });
    assert_eq!(decoded, value);
    assert!(bytes < 256, "{bytes} bytes");
}

#[test]
fn an_oversized_header_is_refused_before_the_rest_is_written() {
    let limits = limits_with(Limit::HeaderBytes, 1 << 10);
    let words = vec!["a word"; 1 << 16];
    let (len_bytes, result) = allocated_bytes(|| Encoder::new().with_limits(limits).encode(&words));
    assert_eq!(exceeded(result.unwrap_err().kind()).0, Limit::HeaderBytes);
    assert!(len_bytes < 1 << 13, "{len_bytes} bytes");
}

#[test]
fn inline_tensors_past_the_header_limit_are_refused_before_they_are_copied() {
    let limits = limits_with(Limit::HeaderBytes, 1 << 10);
    let mut encoder = Encoder::new().with_threshold_bytes(usize::MAX).with_limits(limits);
    let clones = vec![counting(&[1 << 16]); 64];
    let (len_bytes, result) = allocated_bytes(|| encoder.encode(&clones));
    assert_eq!(exceeded(result.unwrap_err().kind()).0, Limit::HeaderBytes);
    assert!(len_bytes < 1 << 12, "{len_bytes} bytes");
}
