//! msgpack with zero-copy tensors, byte-compatible with vLLM.
