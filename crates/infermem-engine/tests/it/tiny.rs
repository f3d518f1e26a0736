//! A tiny model with seeded weights, written to a temporary folder, and ways to run it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use infermem::dtype::bf16;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

pub const VOCAB: usize = 101;

#[derive(Debug)]
pub struct Tiny {
    pub config: Value,
    /// Each tensor's shape and values.
    pub tensors: BTreeMap<String, (Vec<usize>, Vec<bf16>)>,
    /// Environment variables for each run.
    pub env: Vec<(&'static str, OsString)>,
    dir: TempDir,
}

impl Tiny {
    pub fn new() -> Self {
        Self::with(json!({}))
    }

    /// A model whose configuration differs from the usual one by `changes`.
    pub fn with(changes: Value) -> Self {
        Self::seeded(7, changes)
    }

    pub fn seeded(seed: u64, changes: Value) -> Self {
        // No size is a multiple of a vector or a panel, so every tail is exercised.
        let mut config = json!({
            "model_type": "llama", "num_hidden_layers": 2, "hidden_size": 24,
            "intermediate_size": 37, "num_attention_heads": 4, "num_key_value_heads": 2,
            "vocab_size": VOCAB, "max_position_embeddings": 256, "rms_norm_eps": 0.01,
            "rope_theta": 500.0, "tie_word_embeddings": false,
        });
        for (name, value) in changes.as_object().unwrap() {
            config[name] = value.clone();
        }
        let mut tiny = Self {
            config,
            tensors: BTreeMap::new(),
            env: Vec::new(),
            dir: TempDir::new().unwrap(),
        };
        tiny.draw_weights(seed);
        tiny.write("config.json", tiny.config.to_string());
        tiny.write_weights("model.safetensors", Dtype::BF16, |_| true);

        // Token `i` is the word `w{i}`. Truncation and padding are there for the engine to ignore.
        let vocab: BTreeMap<_, _> = (0..VOCAB).map(|id| (format!("w{id}"), id)).collect();
        let tokenizer = json!({
            "pre_tokenizer": { "type": "WhitespaceSplit" },
            "model": { "type": "WordLevel", "vocab": vocab, "unk_token": "w0" },
            "truncation": { "max_length": 2, "strategy": "LongestFirst", "stride": 0 },
            "padding": {
                "strategy": { "Fixed": 9 }, "direction": "Right",
                "pad_id": 0, "pad_type_id": 0, "pad_token": "w0",
            },
        });
        tiny.write("tokenizer.json", tokenizer.to_string());
        tiny
    }

    pub fn size(&self, name: &str) -> usize {
        let derived = || match name {
            "head_dim" => self.size("hidden_size") / self.size("num_attention_heads"),
            "num_key_value_heads" => self.size("num_attention_heads"),
            _ => panic!("no size {name}"),
        };
        self.config[name].as_u64().map_or_else(derived, |size| size as usize)
    }

    fn draw_weights(&mut self, seed: u64) {
        let vocab = self.size("vocab_size");
        let (hidden, mlp) = (self.size("hidden_size"), self.size("intermediate_size"));
        let query = self.size("num_attention_heads") * self.size("head_dim");
        let kv = self.size("num_key_value_heads") * self.size("head_dim");
        let mut shapes = vec![
            ("model.embed_tokens".to_owned(), vec![vocab, hidden]),
            ("model.norm".to_owned(), vec![hidden]),
        ];
        if self.config["tie_word_embeddings"] == false {
            shapes.push(("lm_head".to_owned(), vec![vocab, hidden]));
        }
        for layer in 0..self.size("num_hidden_layers") {
            let parts = [
                ("input_layernorm", vec![hidden]),
                ("self_attn.q_proj", vec![query, hidden]),
                ("self_attn.k_proj", vec![kv, hidden]),
                ("self_attn.v_proj", vec![kv, hidden]),
                ("self_attn.o_proj", vec![hidden, query]),
                ("post_attention_layernorm", vec![hidden]),
                ("mlp.gate_proj", vec![mlp, hidden]),
                ("mlp.up_proj", vec![mlp, hidden]),
                ("mlp.down_proj", vec![hidden, mlp]),
            ];
            shapes
                .extend(parts.map(|(name, shape)| (format!("model.layers.{layer}.{name}"), shape)));
        }
        let mut rng = fastrand::Rng::with_seed(seed);
        for (name, shape) in shapes {
            // Weights this large make attention sharp, so one wrong slot changes the tokens.
            let mut draw = || match shape[..] {
                [_, inputs] => (rng.f32() - 0.5) * 6.0 / (inputs as f32).sqrt(),
                _ => 0.5 + rng.f32(),
            };
            let values = (0..shape.iter().product()).map(|_| bf16::from_f32(draw())).collect();
            self.tensors.insert(format!("{name}.weight"), (shape, values));
        }
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.dir.path().join(file)
    }

    pub fn write(&self, file: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(file), contents).unwrap();
    }

    /// Writes the tensors that `keep` accepts, labelled as `dtype`.
    pub fn write_weights(&self, file: &str, dtype: Dtype, keep: impl Fn(&str) -> bool) {
        let views = self.tensors.iter().filter(|(name, _)| keep(name)).map(|(name, tensor)| {
            (
                name,
                TensorView::new(dtype, tensor.0.clone(), bytemuck::cast_slice(&tensor.1)).unwrap(),
            )
        });
        self.write(file, safetensors::serialize(views, None).unwrap());
    }

    /// Moves the weights into two files, with an index.
    pub fn shard(&self) {
        let file_of =
            |name: &str| if name.contains("mlp") { "a.safetensors" } else { "b.safetensors" };
        for file in ["a.safetensors", "b.safetensors"] {
            self.write_weights(file, Dtype::BF16, |name| file_of(name) == file);
        }
        let map: BTreeMap<_, _> = self.tensors.keys().map(|name| (name, file_of(name))).collect();
        self.write("model.safetensors.index.json", json!({ "weight_map": map }).to_string());
        fs::remove_file(self.path("model.safetensors")).unwrap();
    }

    /// The engine's command line for this model, with `flags` split at spaces.
    pub fn command(&self, flags: &str) -> Command {
        let mut command = Command::new(engine());
        command.current_dir(self.dir.path()).args(["--model", "."]).args(flags.split_whitespace());
        command.envs(self.env.iter().cloned());
        command
    }

    /// The JSON of a run that must succeed.
    pub fn json(&self, flags: &str) -> Value {
        let output = self.command(flags).arg("--json").output().unwrap();
        assert!(output.status.success(), "{flags}: {}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    /// The JSON of a run over `prompts`.
    pub fn generate(&self, prompts: &[Vec<u32>], flags: &str) -> Value {
        let lines = prompts.iter().map(|ids| format!("{}\n", json!({ "prompt_ids": ids })));
        self.write("requests.jsonl", lines.collect::<String>());
        self.json(&format!("--requests requests.jsonl {flags}"))
    }

    /// Asserts that a run fails without a panic, and with a message that contains `expected`.
    #[track_caller]
    pub fn assert_fails(&self, flags: &str, expected: &str) {
        let output = self.command(flags).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(matches!(output.status.code(), Some(1 | 2)), "{}: {message}", output.status);
        assert!(message.contains(expected), "expected {expected:?} in {message:?}");
        assert!(output.stdout.is_empty());
    }
}

/// The engine's binary. Cargo names it only to a test, and puts it in the folder above an example.
fn engine() -> PathBuf {
    let above = || env::current_exe().unwrap().with_file_name("../infermem-engine");
    let built = option_env!("CARGO_BIN_EXE_infermem-engine").map_or_else(above, PathBuf::from);
    infermem_cudasim::program(built.to_str().unwrap())
}

/// Seeded token ids.
pub fn tokens(seed: u64, len: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.u32(..VOCAB as u32)).collect()
}

/// One field of every request in a report.
pub fn column<T: serde::de::DeserializeOwned>(report: &Value, name: &str) -> Vec<T> {
    let requests = report["requests"].as_array().unwrap();
    requests.iter().map(|request| T::deserialize(&request[name]).unwrap()).collect()
}

pub fn cached(report: &Value) -> Vec<usize> {
    column(report, "cached_tokens")
}
