//! The model's operators, on plain slices. They know nothing of infermem's memory.
//!
//! Every sum runs in an order that depends only on the token it belongs to, so a token's result
//! is the same to the bit in any batch, at any block size and on any number of threads.

mod attention;
mod matmul;
mod rows;
mod vector;

pub use attention::{Paged, attention};
pub use matmul::{matmul, pack, unpack_row};
pub use rows::{argmax, cumulate, last_rows, rms_norm, rope, store_kv, swiglu};
