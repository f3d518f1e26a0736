//! An inline array for rmp-serde.
//!
//! `Tensor` would take a slow general path through it, so it gets the leanest type that, like
//! `Tensor`, owns its contents: only the data allocates. Unlike `Tensor`, it checks no lengths.

use infermem_wire::Bytes;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

#[derive(Serialize, Deserialize)]
pub struct Array(DType, SmallVec<[usize; 4]>, Ext);

#[derive(Serialize, Deserialize)]
enum DType {
    #[serde(rename = "<i4")]
    I32,
    #[serde(rename = "<f4")]
    F32,
    #[serde(rename = "<i8")]
    I64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename = "_ExtStruct")]
struct Ext((i8, Bytes));
