//! KV cache events and block hashes, as vLLM publishes them.
//!
//! Routers such as NVIDIA Dynamo and llm-d send each request to the engine that has most of its
//! prompt cached, and learn what is cached from vLLM's events. With the feature `zmq`, `Publisher`
//! sends them for a [`KvManager`](infermem_kv::KvManager). For any other transport, use its parts:
//!
//! ```
//! use infermem_events::{Batch, Form, KvEvent, Translator};
//! use infermem_kv::{KvManager, Prompt};
//!
//! let mut kv = KvManager::builder(1024, 4).events(true).build()?;
//! let mut translator = Translator::new(&kv);
//!
//! let tokens = [1, 2, 3, 4, 5, 6];
//! let seq = kv.admit(Prompt::new(&tokens))?;
//! kv.reserve(&seq, tokens.len())?;
//! kv.commit(&seq, &tokens)?;
//!
//! let events = translator.translate(kv.drain_events());
//! let payload = Batch::new(events).encode(Form::Maps)?;
//!
//! let [KvEvent::BlockStored(stored)] = &Batch::decode(payload)?.events[..] else { panic!() };
//! assert_eq!(stored.token_ids, [1, 2, 3, 4]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod codec;
mod event;
mod hash;
#[cfg(feature = "zmq")]
mod publisher;
mod translate;

pub use infermem_wire::{Bytes, Value};

#[cfg(feature = "zmq")]
pub use crate::publisher::{PublishError, Publisher, PublisherBuilder};
pub use crate::{
    codec::Form,
    event::{Batch, BlockHash, BlockRemoved, BlockStored, KvEvent},
    hash::{Algorithm, BlockHasher, Digest, ExtraKey},
    translate::Translator,
};
