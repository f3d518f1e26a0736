//! Buffers, streams, events and copies for LLM inference engines.
