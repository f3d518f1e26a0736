//! The memory subsystem of an LLM inference engine.

pub use infermem_device as device;
pub use infermem_dtype as dtype;
pub use infermem_graph as graph;
pub use infermem_kv as kv;
pub use infermem_pool as pool;
pub use infermem_wire as wire;
