//! Paged KV cache manager with exact prefix caching.
