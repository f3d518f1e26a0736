//! Messages that vLLM wrote decode to their expected values and re-encode to the same bytes.
//!
//! With `INFERMEM_DATA` set, this checks all of `wire/vllm` and `wire/msgpack-test-suite.json` in that
//! folder. Otherwise it checks the copies in `tests/fixtures`.

mod engine_outputs;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{env, fs, io};

use infermem_dtype::{bf16, f16};
use infermem_wire::{Bytes, DType, Decoder, Dialect, Element, Encoder, Ext, Tensor, Value};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use sha2::{Digest, Sha256};

use crate::engine_outputs::Outputs;

/// The fewest cases that each version may have, so that a partial folder cannot pass.
const FULL_SET: [(&str, usize); 4] = [("0.22.1", 2), ("0.35.0", 52), ("0.8.4", 32), ("0.8.5", 5)];
const COPIES: [(&str, usize); 4] = [("0.22.1", 1), ("0.35.0", 12), ("0.8.4", 2), ("0.8.5", 1)];

#[test]
fn every_case_decodes_and_re_encodes() {
    let data = env::var_os("INFERMEM_DATA").map(|folder| PathBuf::from(folder).join("wire"));
    let (root, required) = match &data {
        Some(data) => (data.join("vllm"), FULL_SET),
        None => (Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures"), COPIES),
    };

    let mut checked = BTreeMap::new();
    for version in folders(&root) {
        let cases = folders(&version);
        cases.iter().for_each(|folder| Case::read(folder).check());
        checked.insert(version.file_name().unwrap().to_str().unwrap().to_owned(), cases.len());
    }
    for (version, at_least) in required {
        let found = checked.get(version).copied().unwrap_or(0);
        assert!(found >= at_least, "{root:?} has {found} of the {at_least} cases of {version}");
    }
    // Not `println!`, which the harness would swallow.
    let total: usize = checked.values().sum();
    writeln!(io::stdout(), "checked {total} vLLM cases: {checked:?}").unwrap();

    if let Some(data) = data {
        let (values, encodings) = check_msgpack_suite(&data.join("msgpack-test-suite.json"));
        assert!(values >= 85 && encodings >= 233, "only {values} values, {encodings} encodings");
        writeln!(io::stdout(), "checked {values} msgpack values in {encodings} encodings").unwrap();
    }
}

struct Case {
    folder: PathBuf,
    expected: Json,
    frames: Vec<Bytes>,
}

/// Where the tensors of a rebuilt value keep their elements.
#[derive(Clone, Copy, Debug)]
enum Source {
    /// As they were in Python.
    Original,
    /// In column-major order and backwards, so that every stride is negative.
    Backwards,
}

impl Case {
    fn read(folder: &Path) -> Self {
        // Shown only if the case fails.
        #[expect(clippy::print_stdout)]
        let () = println!("{}", folder.display());
        let expected: Json = serde_json::from_slice(&read(&folder.join("expected.json"))).unwrap();
        let frames = list(&expected["frames"]).iter().enumerate().map(|(index, described)| {
            let frame = read(&folder.join(format!("{index}.bin")));
            assert_eq!(sha256(&frame), described["sha256"], "frame {index}");
            frame
        });
        Self { folder: folder.to_owned(), frames: frames.collect(), expected }
    }

    fn check(&self) {
        let decoded: Value = self.round_trip();
        for source in [Source::Original, Source::Backwards] {
            let rebuilt = self.compare(&self.expected["value"], &decoded, source);
            assert!(*self.encoder().encode(&rebuilt).unwrap() == *self.frames, "from {source:?}");
        }

        match self.expected["case"].as_str().unwrap() {
            "mixed_object" => drop(self.round_trip::<Mixed>()),
            "engine_outputs_256" | "engine_outputs_logprobs" => {
                drop(self.round_trip::<Outputs<Tensor>>())
            }
            "kv_events_int_hashes" if self.expected["vllm"] == "0.35.0" => {
                drop(self.round_trip::<(f64, Vec<KvEvent>, Option<u32>)>());
            }
            "top_level_tensor" => drop(self.round_trip::<Tensor>()),
            "threshold_0" | "torch_0d" | "torch_empty" => drop(self.round_trip::<Vec<Tensor>>()),
            _ => {}
        }

        let mut cut = self.frames.clone();
        let len = cut[0].len();
        for end in (0..len).rev().step_by(len.div_ceil(2000)) {
            cut[0].truncate(end);
            assert!(Decoder::new().decode::<Value>(&cut).is_err(), "cut at {end}");
        }
    }

    fn round_trip<T: Serialize + DeserializeOwned>(&self) -> T {
        let value = Decoder::new().decode(&self.frames).unwrap();
        let message = self.encoder().encode(&value).unwrap();
        assert_eq!(message[0], self.frames[0]);
        assert!(*message == *self.frames, "the tensor frames differ");
        value
    }

    /// Leaves the threshold to the dialect, except in the cases that changed it.
    fn encoder(&self) -> Encoder {
        let (dialect, usual) = match self.expected["vllm"].as_str().unwrap() {
            "0.8.4" => (Dialect::V0_8_4, 512),
            _ => (Dialect::V0_8_5, 256),
        };
        let encoder = Encoder::new().with_dialect(dialect);
        match number(&self.expected["size_threshold"]) {
            threshold if threshold == usual => encoder,
            threshold => encoder.with_threshold_bytes(threshold),
        }
    }

    /// Asserts that `decoded` is as expected, and builds the value anew from the expectation.
    fn compare(&self, expected: &Json, decoded: &Value, source: Source) -> Value {
        if let Some(expected) = expected.get("$tensor") {
            let tensor = decoded.as_tensor().unwrap_or_else(|| panic!("{decoded:?} is no tensor"));
            self.compare_tensor(expected, tensor);
            return self.rebuild_tensor(expected, tensor, source).into();
        }
        match (expected.get("$map").unwrap_or(expected), decoded) {
            (Json::Array(pairs), Value::Map(entries)) if expected.is_object() => {
                assert_eq!(pairs.len(), entries.len());
                // A clone, because the expectation does not record the width of the header.
                let mut rebuilt = entries.clone();
                for (pair, (key, value)) in pairs.iter().zip(rebuilt.iter_mut()) {
                    *key = self.compare(&pair[0], key, source);
                    *value = self.compare(&pair[1], value, source);
                }
                Value::Map(rebuilt)
            }
            (Json::Array(expected_items), Value::Array(items)) if expected.is_array() => {
                assert_eq!(expected_items.len(), items.len());
                let items = expected_items.iter().zip(items);
                Value::Array(items.map(|(json, item)| self.compare(json, item, source)).collect())
            }
            _ => {
                let value = if let Some(bits) = expected["$f64"].as_str() {
                    Value::Float(f64::from_bits(u64::from_str_radix(bits, 16).unwrap()))
                } else if let Some(data) = expected.get("$bin") {
                    Value::Bin(unhex(data))
                } else if let Some(code) = expected.get("$ext") {
                    Value::Ext(Ext { code: number(code), data: unhex(&expected["hex"]) })
                } else {
                    plain(expected)
                };
                // As text, which tells the two zeros apart and takes a NaN for itself.
                assert_eq!(format!("{decoded:?}"), format!("{value:?}"));
                value
            }
        }
    }

    fn compare_tensor(&self, expected: &Json, tensor: &Tensor) {
        assert_eq!(tensor.dtype().to_string(), expected["dtype"]);
        assert_eq!(tensor.shape(), numbers::<usize>(&expected["shape"]));
        let data = tensor.as_bytes().unwrap();
        assert_eq!(sha256(data), expected["sha256"]);
        match expected["frame"].as_u64() {
            Some(index) => assert_eq!(data.as_ptr(), self.frames[index as usize].as_ptr()),
            None if data.is_empty() => {}
            None => assert!(self.frames[0].as_ptr_range().contains(&data.as_ptr())),
        }

        let Some(values) = expected.get("values") else { return };
        let text: Vec<&str> = list(values).iter().map(|value| value.as_str().unwrap()).collect();
        match tensor.dtype().element() {
            Some(DType::Bool) => {
                let expected: Vec<bool> = text.iter().map(|&text| text == "True").collect();
                assert_eq!(*tensor.bools().unwrap(), expected);
            }
            Some(DType::U8) => compare_values::<u8, u64>(tensor, &text),
            Some(DType::U16) => compare_values::<u16, u64>(tensor, &text),
            Some(DType::U32) => compare_values::<u32, u64>(tensor, &text),
            Some(DType::U64) => compare_values::<u64, u64>(tensor, &text),
            Some(DType::I8) => compare_values::<i8, i64>(tensor, &text),
            Some(DType::I16) => compare_values::<i16, i64>(tensor, &text),
            Some(DType::I32) => compare_values::<i32, i64>(tensor, &text),
            Some(DType::I64) => compare_values::<i64, i64>(tensor, &text),
            Some(DType::F16) => compare_values::<f16, f64>(tensor, &text),
            Some(DType::BF16) => compare_values::<bf16, f64>(tensor, &text),
            Some(DType::F32) => compare_values::<f32, f64>(tensor, &text),
            Some(DType::F64) => compare_values::<f64, f64>(tensor, &text),
            // The rest have no Rust type; the digest has covered their bytes.
            _ => {}
        }
    }

    fn rebuild_tensor(&self, expected: &Json, tensor: &Tensor, source: Source) -> Tensor {
        // A torch tensor starts out in torch's spelling, and the dialect has to change it.
        let dtype = match tensor.dtype().element() {
            Some(element) if expected["kind"] == "torch" => element.into(),
            _ => tensor.dtype(),
        };
        let shape = tensor.shape();
        let (strides, offset, file) = match (source, expected.get("view")) {
            (Source::Original, None) => {
                return Tensor::from_bytes(dtype, shape, tensor.to_bytes().unwrap()).unwrap();
            }
            (Source::Original, Some(view)) => {
                (numbers(&view["strides"]), number(&view["offset"]), view["storage"].as_str())
            }
            (Source::Backwards, _) => {
                let stride = |axis| -(shape[..axis].iter().product::<usize>() as isize);
                let last = tensor.num_elements().saturating_sub(1);
                ((0..shape.len()).map(stride).collect(), last, None)
            }
        };
        let storage = match file {
            Some(file) => read(&self.folder.join(file)),
            None => scatter(tensor, &strides, offset),
        };
        Tensor::from_strided_bytes(dtype, shape, &strides, offset, storage).unwrap()
    }
}

/// A storage that has the elements of `tensor` at these strides, and filler between them.
fn scatter(tensor: &Tensor, strides: &[isize], offset: usize) -> Bytes {
    let size = tensor.dtype().size_in_bytes();
    let mut storage = Vec::new();
    for (mut index, element) in tensor.as_bytes().unwrap().chunks(size).enumerate() {
        let mut at = offset as isize;
        for (&len, &stride) in tensor.shape().iter().zip(strides).rev() {
            at += (index % len) as isize * stride;
            index /= len;
        }
        let start = at as usize * size;
        storage.resize(storage.len().max(start + size), 0xee);
        storage[start..start + size].copy_from_slice(element);
    }
    storage.into()
}

fn compare_values<T, Wide>(tensor: &Tensor, text: &[&str])
where
    T: Element + Into<Wide>,
    Wide: FromStr<Err: Debug> + Debug,
{
    let actual: Vec<Wide> = tensor.values::<T>().unwrap().iter().map(|&v| v.into()).collect();
    let expected: Vec<Wide> = text.iter().map(|text| text.parse().unwrap()).collect();
    assert_eq!(format!("{actual:?}"), format!("{expected:?}"));
}

#[derive(Serialize, Deserialize)]
struct Mixed {
    tensor1: Tensor,
    a_string: String,
    list_of_tensors: Vec<Tensor>,
    numpy_array: Tensor,
    unrecognized: Ext,
    small_f_contig_tensor: Tensor,
    large_f_contig_tensor: Tensor,
    small_non_contig_tensor: Tensor,
    large_non_contig_tensor: Tensor,
}

/// `BlockStored` has sixteen fields with its tag, and so a long header however few are set.
#[derive(Serialize, Deserialize)]
#[serde(tag = "type")]
#[expect(clippy::large_enum_variant)]
enum KvEvent {
    BlockStored {
        block_hashes: Vec<u64>,
        parent_block_hash: Option<u64>,
        token_ids: Vec<u32>,
        block_size: u32,
        lora_id: Option<u32>,
        medium: Option<String>,
        lora_name: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        extra_keys: Option<Value>,
        #[serde(skip_serializing_if = "Option::is_none")]
        group_idx: Option<Value>,
        #[serde(skip_serializing_if = "Option::is_none")]
        kv_cache_spec_kind: Option<Value>,
        #[serde(skip_serializing_if = "Option::is_none")]
        kv_cache_spec_sliding_window: Option<Value>,
        #[serde(skip_serializing_if = "Option::is_none")]
        locality: Option<Value>,
        #[serde(skip_serializing_if = "Option::is_none")]
        ownership: Option<Value>,
        #[serde(skip_serializing_if = "Option::is_none")]
        session_id: Option<Value>,
        #[serde(skip_serializing_if = "Option::is_none")]
        lookahead_token_ids: Option<Value>,
    },
    BlockRemoved {
        block_hashes: Vec<u64>,
        medium: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        group_idx: Option<Value>,
    },
    AllBlocksCleared,
}

/// Every encoding decodes to its value, and the value encodes to the shortest of its kind.
fn check_msgpack_suite(path: &Path) -> (usize, usize) {
    let suite: BTreeMap<String, Vec<Json>> = serde_json::from_slice(&read(path)).unwrap();
    let (mut num_values, mut num_encodings) = (0, 0);
    for entry in suite.values().flatten() {
        let encodings: Vec<Bytes> = list(&entry["msgpack"]).iter().map(unhex).collect();
        let expected = suite_value(entry);
        let is_float = |encoding: &Bytes| matches!(encoding[0], 0xca | 0xcb);
        for encoding in &encodings {
            let decoded: Value = Decoder::new().decode(std::slice::from_ref(encoding)).unwrap();
            match expected {
                Value::Int(n) if is_float(encoding) => assert_eq!(decoded, Value::Float(n as f64)),
                _ => assert_eq!(decoded, expected),
            }
        }

        let ours = &Encoder::new().encode(&expected).unwrap()[0];
        assert!(encodings.contains(ours), "{ours:?} is no encoding of {entry}");
        // vLLM widens every float to 64 bits, and so do we.
        let mut rivals = encodings.iter().filter(|encoding| !is_float(encoding));
        assert!(rivals.all(|rival| ours.len() <= rival.len()), "{ours:?} is long for {entry}");
        num_values += 1;
        num_encodings += encodings.len();
    }
    (num_values, num_encodings)
}

fn suite_value(entry: &Json) -> Value {
    // `bignum` sorts before the inexact `number` that some entries also have.
    let (kind, value) =
        entry.as_object().unwrap().iter().filter(|e| e.0 != "msgpack").min_by_key(|e| e.0).unwrap();
    match kind.as_str() {
        "bignum" => Value::Int(value.as_str().unwrap().parse().unwrap()),
        "binary" => Value::Bin(unhex(value)),
        "ext" => Value::Ext(Ext { code: number(&value[0]), data: unhex(&value[1]) }),
        "timestamp" => {
            let (seconds, nanos): (i64, u32) = (number(&value[0]), number(&value[1]));
            let data = match u64::try_from(seconds) {
                Ok(s) if s >> 32 == 0 && nanos == 0 => (s as u32).to_be_bytes().to_vec(),
                Ok(s) if s >> 34 == 0 => (u64::from(nanos) << 34 | s).to_be_bytes().to_vec(),
                _ => [&nanos.to_be_bytes()[..], &seconds.to_be_bytes()].concat(),
            };
            Value::Ext(Ext { code: -1, data: data.into() })
        }
        _ => plain(value),
    }
}

fn plain(json: &Json) -> Value {
    match json {
        Json::Null => Value::Nil,
        Json::Bool(value) => Value::Bool(*value),
        Json::Number(n) => n.as_i128().map_or(Value::Float(n.as_f64().unwrap()), Value::Int),
        Json::String(text) => Value::Str(text.clone()),
        Json::Array(items) => Value::Array(items.iter().map(plain).collect()),
        Json::Object(map) => {
            Value::Map(map.iter().map(|(k, v)| (Value::Str(k.clone()), plain(v))).collect())
        }
    }
}

fn folders(parent: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(parent).unwrap_or_else(|error| panic!("{parent:?}: {error}"));
    let mut paths: Vec<_> = entries.map(|e| e.unwrap().path()).filter(|p| p.is_dir()).collect();
    paths.sort();
    paths
}

fn read(path: &Path) -> Bytes {
    fs::read(path).unwrap_or_else(|error| panic!("{path:?}: {error}")).into()
}

fn list(json: &Json) -> &[Json] {
    json.as_array().unwrap()
}

fn number<T: TryFrom<i64, Error: Debug>>(json: &Json) -> T {
    json.as_i64().unwrap().try_into().unwrap()
}

fn numbers<T: TryFrom<i64, Error: Debug>>(json: &Json) -> Vec<T> {
    list(json).iter().map(number).collect()
}

fn unhex(json: &Json) -> Bytes {
    let hex = json.as_str().unwrap().replace('-', "");
    (0..hex.len()).step_by(2).map(|i| u8::from_str_radix(&hex[i..i + 2], 16).unwrap()).collect()
}

fn sha256(data: &[u8]) -> String {
    Sha256::digest(data).iter().map(|byte| format!("{byte:02x}")).collect()
}
