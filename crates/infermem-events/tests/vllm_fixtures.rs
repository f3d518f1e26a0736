//! Our hashes and batches are vLLM's, byte for byte.
//!
//! With `INFERMEM_DATA` set, this checks `wire/block_hashes.json` and `wire/vllm` in that folder.
//! Otherwise it checks the copies in `tests/fixtures`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use infermem_events::{
    Algorithm, Batch, BlockHash, BlockHasher, ExtraKey, Form, KvEvent, Translator,
};
use infermem_kv::{Adapter, KvManager, Media, Prompt};
use infermem_wire::Value;
use serde::Deserialize;
use serde_json::Value as Json;

/// The folder, and the fewest vectors that it may have.
fn data() -> (PathBuf, usize) {
    match env::var_os("INFERMEM_DATA") {
        Some(folder) => (PathBuf::from(folder).join("wire"), 29),
        None => (Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures"), 7),
    }
}

#[derive(Deserialize)]
struct Vector {
    name: String,
    algo: String,
    none_hash_seed: String,
    block_size: usize,
    tokens: Vec<u32>,
    cache_salt: Option<String>,
    lora: Option<Lora>,
    lookahead: usize,
    mm: Vec<Span>,
    extra_keys: Vec<Json>,
    hashes: Vec<String>,
    event_hashes_u64: Vec<u64>,
}

#[derive(Deserialize)]
struct Lora {
    name: String,
    path: String,
}

#[derive(Deserialize)]
struct Span {
    identifier: String,
    offset: usize,
    length: usize,
}

impl Vector {
    fn hasher(&self) -> BlockHasher {
        let algorithm = match &*self.algo {
            "sha256_cbor" => Algorithm::Sha256Cbor,
            "xxhash_cbor" => Algorithm::XxhashCbor,
            other => panic!("unknown algorithm {other}"),
        };
        BlockHasher::new(algorithm, &self.none_hash_seed)
    }

    fn check_hasher(&self) {
        let (mut hasher, mut digests) = (self.hasher(), Vec::new());
        for (index, keys) in self.extra_keys.iter().enumerate() {
            let keys = if self.lookahead > 0 { &keys[0] } else { keys };
            let keys: Vec<_> = keys.as_array().into_iter().flatten().map(extra_key).collect();
            let (block, rest) = self.tokens[index * self.block_size..].split_at(self.block_size);
            let lookahead = &rest[..self.lookahead];
            digests.push(hasher.hash_with_lookahead(digests.last(), block, &keys, lookahead));
        }
        let whole: Vec<_> = digests.iter().map(|digest| format!("{digest:?}")).collect();
        assert_eq!(whole, self.hashes, "{}", self.name);
        let ints: Vec<_> = digests.iter().map(|digest| digest.to_u64()).collect();
        assert_eq!(ints, self.event_hashes_u64, "{}", self.name);
    }

    /// The hashes that are published when a manager computes the prompt in steps of `step_tokens`.
    fn published(&self, step_tokens: usize, whole_digests: bool) -> Vec<String> {
        let mut kv = KvManager::builder(64, self.block_size)
            .draft_depth(self.lookahead)
            .events(true)
            .build()
            .unwrap();
        let mut translator =
            Translator::new(&kv).with_hasher(self.hasher()).with_whole_digests(whole_digests);
        let span =
            |it: &Span| Media::new(it.offset..it.offset + it.length, it.identifier.as_bytes());
        let media: Vec<_> = self.mm.iter().map(span).collect();
        let mut prompt = Prompt::new(&self.tokens).media(&media);
        let adapter;
        if let Some(Lora { name, path }) = &self.lora {
            adapter = Adapter::new(name, b"weights");
            (prompt, translator) =
                (prompt.adapter(&adapter), translator.with_adapter_path(name, path));
        }
        if let Some(salt) = &self.cache_salt {
            prompt = prompt.salt(salt.as_bytes());
        }
        let (seq, mut hashes) = (kv.admit(prompt).unwrap(), Vec::new());
        for tokens in self.tokens.chunks(step_tokens) {
            kv.reserve(&seq, tokens.len()).unwrap();
            kv.commit(&seq, tokens).unwrap();
            for event in translator.translate(kv.drain_events()) {
                let KvEvent::BlockStored(stored) = event else { panic!("{event:?}") };
                hashes.extend(stored.block_hashes.into_iter().map(|hash| match hash {
                    BlockHash::Int(hash) => hash.to_string(),
                    BlockHash::Bytes(digest) => format!("{digest:x}"),
                    other => panic!("{other:?}"),
                }));
            }
        }
        hashes
    }
}

fn extra_key(key: &Json) -> ExtraKey {
    let text = |index: usize| key[index].as_str().unwrap().into();
    match key[0].as_str().unwrap() {
        "lora" => ExtraKey::Lora { name: text(1), path: text(2) },
        "mm" => ExtraKey::Media { id: text(1), offset_tokens: key[2].as_i64().unwrap() },
        "cache_salt" => ExtraKey::Salt(text(1)),
        other => panic!("unknown key {other}"),
    }
}

#[test]
fn every_hash_vector_matches_from_the_hasher_and_from_a_manager() {
    let (root, at_least) = data();
    let file: Json =
        serde_json::from_slice(&fs::read(root.join("block_hashes.json")).unwrap()).unwrap();
    let vectors = Vec::<Vector>::deserialize(&file["vectors"]).unwrap();
    assert!(vectors.len() >= at_least, "only {} vectors", vectors.len());
    for vector in &vectors {
        vector.check_hasher();
        let ints: Vec<_> = vector.event_hashes_u64.iter().map(u64::to_string).collect();
        assert_eq!(vector.published(usize::MAX, true), vector.hashes, "{}", vector.name);
        assert_eq!(vector.published(7, false), ints, "{}", vector.name);
    }
    // Not `println!`, which the harness would swallow.
    writeln!(io::stdout(), "checked {} block hash vectors", vectors.len()).unwrap();
}

#[test]
fn batches_of_both_forms_decode_and_re_encode() {
    for (version, form, rank) in [("0.35.0", Form::Maps, None), ("0.22.1", Form::Arrays, Some(0))] {
        for kind in ["int", "bytes"] {
            let path = data().0.join(format!("vllm/{version}/kv_events_{kind}_hashes/0.bin"));
            let payload = fs::read(&path).unwrap();
            let batch = Batch::decode(payload.clone()).unwrap();
            assert_eq!(batch.encode(form).unwrap(), payload, "{path:?}");
            assert_eq!(batch.timestamp_s, 1_745_000_000.5);
            assert!(kind == "bytes" || batch.data_parallel_rank == rank);
            check_events(&batch.events, kind == "int");

            for form in [Form::Maps, Form::Arrays] {
                assert_eq!(Batch::decode(batch.encode(form).unwrap()).unwrap(), batch);
            }
            assert!((0..payload.len()).all(|len| Batch::decode(payload[..len].to_vec()).is_err()));
        }
    }
}

fn check_events(events: &[KvEvent], are_ints: bool) {
    use KvEvent::{AllBlocksCleared, BlockRemoved, BlockStored};
    let [BlockStored(a), BlockStored(b), BlockRemoved(c), BlockRemoved(d), AllBlocksCleared] =
        events
    else {
        panic!("{events:?}")
    };
    assert_eq!(matches!(a.block_hashes[0], BlockHash::Int(_)), are_ints);
    assert_eq!((a.block_size, a.token_ids.len(), a.medium.as_deref()), (16, 32, Some("GPU")));
    assert_eq!(a.parent_block_hash, None);
    assert_eq!(b.parent_block_hash.as_ref(), Some(&a.block_hashes[1]));
    assert_eq!((b.lora_id, b.lora_name.as_deref(), b.group_idx), (Some(7), Some("sql"), Some(0)));
    assert_eq!(b.kv_cache_spec_kind.as_deref(), Some("full_attention"));
    let text = |text: &str| Value::Str(text.into());
    let keys = vec![text("sql"), Value::Array(vec![text("img"), Value::Int(3)]), text("salt")];
    assert_eq!(b.extra_keys, Some(vec![Some(keys)]));
    assert_eq!((&c.block_hashes[..], c.group_idx), (&a.block_hashes[..1], None));
    assert_eq!((d.medium.as_deref(), d.group_idx), (None, Some(1)));
}
