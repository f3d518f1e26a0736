//! Batches as msgpack, in both of vLLM's forms.

use std::fmt;

use infermem_wire::{Bytes, Decoder, Encoder, Error};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Batch, BlockHash, KvEvent};

/// Which vLLM to look like. Routers of both kinds are in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Form {
    /// As 0.35.0: an event is a map with a `type` key, and a replayed batch has its topic.
    #[default]
    Maps,
    /// As 0.22.1: an event is an array that starts with its type, and a replayed batch has no topic.
    Arrays,
}

impl Batch {
    /// The payload that vLLM would send. It fails only past the wire's
    /// [limits](infermem_wire::Limits).
    pub fn encode(&self, form: Form) -> Result<Bytes, Error> {
        let Self { timestamp_s, events, data_parallel_rank } = self;
        let events: Vec<_> = events.iter().map(|event| InForm(event, form)).collect();
        // A payload is one frame, whatever its keys hold.
        let mut encoder = Encoder::new().with_threshold_bytes(usize::MAX);
        let message = encoder.encode(&(timestamp_s, events, data_parallel_rank))?;
        Ok(message.into_frames().swap_remove(0))
    }

    /// Reads a payload of either form. Fields that a newer vLLM has added are skipped.
    pub fn decode(payload: impl Into<Bytes>) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Payload {
            ts: f64,
            events: Vec<EitherForm>,
            #[serde(default)]
            data_parallel_rank: Option<u32>,
        }
        let Payload { ts, events, data_parallel_rank } =
            Decoder::new().decode(&[payload.into()])?;
        let events = events.into_iter().map(|event| event.0).collect();
        Ok(Self { timestamp_s: ts, events, data_parallel_rank })
    }
}

struct InForm<'a>(&'a KvEvent, Form);

impl Serialize for InForm<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match (self.1, self.0) {
            (Form::Maps, event) => event.serialize(serializer),
            (Form::Arrays, KvEvent::BlockStored(event)) => (
                "BlockStored",
                &event.block_hashes,
                &event.parent_block_hash,
                &event.token_ids,
                event.block_size,
                event.lora_id,
                &event.medium,
                &event.lora_name,
                &event.extra_keys,
                event.group_idx,
                &event.kv_cache_spec_kind,
                event.kv_cache_spec_sliding_window,
            )
                .serialize(serializer),
            (Form::Arrays, KvEvent::BlockRemoved(event)) => {
                ("BlockRemoved", &event.block_hashes, &event.medium, event.group_idx)
                    .serialize(serializer)
            }
            (Form::Arrays, KvEvent::AllBlocksCleared) => {
                ("AllBlocksCleared",).serialize(serializer)
            }
        }
    }
}

/// serde's own reading of a tagged array refuses fields that it does not know.
struct EitherForm(KvEvent);

impl<'de> Deserialize<'de> for EitherForm {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(EventVisitor).map(Self)
    }
}

struct EventVisitor;

impl<'de> Visitor<'de> for EventVisitor {
    type Value = KvEvent;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a KV event")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<KvEvent, A::Error> {
        KvEvent::deserialize(MapAccessDeserializer::new(map))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<KvEvent, A::Error> {
        #[derive(Deserialize)]
        #[serde(variant_identifier)]
        enum Type {
            BlockStored,
            BlockRemoved,
            AllBlocksCleared,
        }
        let kind = seq.next_element()?.ok_or_else(|| de::Error::missing_field("type"))?;
        let fields = SeqAccessDeserializer::new(&mut seq);
        let event = match kind {
            Type::BlockStored => KvEvent::BlockStored(Deserialize::deserialize(fields)?),
            Type::BlockRemoved => KvEvent::BlockRemoved(Deserialize::deserialize(fields)?),
            Type::AllBlocksCleared => KvEvent::AllBlocksCleared,
        };
        while seq.next_element::<IgnoredAny>()?.is_some() {}
        Ok(event)
    }
}

impl<'de> Deserialize<'de> for BlockHash {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(HashVisitor)
    }
}

struct HashVisitor;

impl Visitor<'_> for HashVisitor {
    type Value = BlockHash;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a block hash: an integer or bytes")
    }

    fn visit_u64<E>(self, hash: u64) -> Result<BlockHash, E> {
        Ok(BlockHash::Int(hash))
    }

    /// Python's built-in hash is signed.
    fn visit_i64<E>(self, hash: i64) -> Result<BlockHash, E> {
        Ok(BlockHash::Int(hash.cast_unsigned()))
    }

    fn visit_bytes<E>(self, digest: &[u8]) -> Result<BlockHash, E> {
        Ok(BlockHash::Bytes(Bytes::copy_from_slice(digest)))
    }
}
