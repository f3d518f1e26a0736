//! Block pools for LLM inference engines.
