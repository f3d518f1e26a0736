//! Replays of models' own layers, held against real caches and against each other.

use std::time::Duration;

use infermem::{
    DType, Device, KvCache, Metadata, Prompt, Sequence, kv, model::config, tier::HostStore,
};
use infermem_cli::request_trace;
use rstest::rstest;
use serde_json::{Value, json};

use crate::folder::{Folder, lines};

const PREFILL_TOKENS: usize = 1024;
const INPUTS: &str = "t.jsonl --model-config config.json";

/// Each has its family's pattern of layers, with few and small heads. Like the real one, gpt-oss
/// names no dtype.
fn config(family: &str) -> Value {
    let mut config = match family {
        "gpt_oss" => json!({"num_hidden_layers": 4, "sliding_window": 128}),
        "gemma3_text" => json!({"num_hidden_layers": 12, "sliding_window": 256}),
        "qwen3_5_text" => json!({
            "num_hidden_layers": 8, "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
            "linear_num_key_heads": 2, "linear_num_value_heads": 4,
            "linear_key_head_dim": 16, "linear_value_head_dim": 16,
        }),
        "llama4_text" => json!({"num_hidden_layers": 4, "attention_chunk_size": 700}),
        "mistral" => json!({"num_hidden_layers": 2, "sliding_window": 300}),
        "mamba" => json!({"num_hidden_layers": 2, "hidden_size": 16}),
        "deepseek_v3" => json!({"num_hidden_layers": 2, "kv_lora_rank": 24, "qk_rope_head_dim": 8}),
        "whisper" => json!({"decoder_layers": 2, "d_model": 16, "decoder_attention_heads": 2}),
        _ => json!({"num_hidden_layers": 2}),
    };
    if !["mamba", "deepseek_v3", "whisper"].contains(&family) {
        (config["num_key_value_heads"], config["head_dim"]) = (json!(2), json!(8));
    }
    config["model_type"] = family.into();
    config
}

/// Eight conversations after one system prompt. Each turn rewrites the last prompt's end, and
/// sometimes a conversation goes back to an earlier turn.
fn trace(seed: u64) -> String {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (mut conversations, mut fresh) = (vec![vec![0]; 8], 1..);
    let line = |turn: usize| {
        let ids = &mut conversations[rng.usize(..8)];
        if ids.len() > 7 || rng.u8(..6) == 0 {
            ids.truncate(rng.usize(1..=ids.len().div_ceil(2)));
        }
        ids.extend(fresh.by_ref().take(rng.usize(1..5)));
        json!({
            "timestamp": 1000 * turn, "input_length": 512 * ids.len() + rng.usize(1..40),
            "output_length": rng.usize(1..30), "hash_ids": ([&ids[..], &[1000 + turn]].concat()),
        })
    };
    lines((0..40).map(line))
}

fn inputs(family: &str, seed: u64) -> Folder {
    Folder::new().with("t.jsonl", trace(seed)).with("config.json", config(family).to_string())
}

/// Waits for every copy. Another `advance` or poll could start more, and so make the hits depend on
/// timing. Evicting nothing only collects those that have ended.
fn drain(cache: &mut KvCache) {
    while cache.is_transferring() {
        assert!(cache.wait(Duration::from_secs(60)));
        cache.evict_idle(0);
    }
}

fn run_step(cache: &mut KvCache, sequence: &Sequence, tokens: &[u32]) {
    cache.reserve(sequence, tokens.len()).unwrap();
    let mut metadata = Vec::from_iter(cache.groups().iter().map(|_| Metadata::new()));
    cache.prepare([sequence], &mut metadata[..]).unwrap();
    cache.commit(sequence, tokens).unwrap();
}

/// Serves the requests of `t.jsonl` one at a time, with chunked prefill.
pub fn serve(cache: &mut KvCache, folder: &Folder) {
    let requests = request_trace::read(&folder.path("t.jsonl")).unwrap();
    let (mut tokens, step) = (Vec::new(), PREFILL_TOKENS / cache.block_size() * cache.block_size());
    let has_window = cache.groups().iter().any(|group| matches!(group, kv::Group::Window { .. }));
    for (index, request) in requests.iter().enumerate() {
        request.write_prompt(&mut tokens);
        cache.advance(request.arrival);
        drain(cache);
        let sequence = cache.admit(Prompt::new(&tokens)).unwrap();
        while cache.poll_load(&sequence).unwrap().is_pending() {
            drain(cache);
        }
        let mut start = cache.num_committed(&sequence).unwrap();
        while start < tokens.len() {
            let checkpoint = cache.next_checkpoint(&sequence).unwrap();
            let end = checkpoint.or(has_window.then_some(start + step)).unwrap_or(usize::MAX);
            let end = end.min(tokens.len());
            run_step(cache, &sequence, &tokens[start..end]);
            start = end;
        }
        for _ in 1..request.output_tokens {
            cache.advance(request.arrival);
            drain(cache);
            run_step(cache, &sequence, &[request_trace::generated_token(index)]);
        }
        cache.release(sequence).unwrap();
    }
}

#[rstest]
fn a_replay_hits_as_a_real_cache_of_that_layout_does(
    #[values("gpt_oss", "gemma3_text", "qwen3_5_text")] family: &str,
    #[values(("adaptive", 1, 0), ("lru", 1, 0), ("adaptive", 2, 3), ("lru", 4, 1))] case: (
        &str,
        usize,
        usize,
    ),
) {
    let (policy, num_gpus, host_mib) = case;
    let (flag, dtype) =
        if num_gpus == 2 { ("fp8", DType::F8E4M3Fn) } else { ("auto", DType::BF16) };
    let layout = config::read(&config(family).to_string(), Some(dtype)).unwrap().layout;
    let shard = layout.shard(num_gpus).unwrap();
    let block_bytes = shard.bytes_per_block().unwrap();
    let pool_bytes = 17_777 * shard.bytes_per_token().unwrap();

    // A replay's size leaves out the null block.
    let builder = KvCache::sharded(&vec![Device::host(); num_gpus], layout)
        .budget_bytes(pool_bytes + block_bytes);
    let builder = match host_mib {
        0 => builder,
        _ => builder.fingerprint(b"none").tier(HostStore::new(host_mib << 20)),
    };
    let mut cache =
        if policy == "lru" { builder.policy(kv::Lru) } else { builder }.build().unwrap();
    let folder = inputs(family, 1);
    serve(&mut cache, &folder);

    let replay = folder.json(&format!(
        "replay {INPUTS} --policy {policy} --kv-dtype {flag} --tensor-parallel {num_gpus} \
         --capacity-tokens {pool_bytes}B --host-capacity-tokens {host_mib}MiB \
         --prefill-tokens {PREFILL_TOKENS}"
    ));
    let stats = cache.stats();
    assert!(cache.groups().len() > 1 && stats.hit_tokens > 0 && stats.evicted_blocks > 0);
    assert_eq!(replay["block_size"], cache.block_size());
    assert_eq!(replay["bytes_per_block"], block_bytes);
    assert_eq!(replay["input_tokens"], stats.prompt_tokens);
    assert_eq!(replay["hit_tokens"], stats.hit_tokens);
    assert_eq!(replay["miss_tokens"]["evicted"], stats.evicted_tokens);
    assert_eq!(replay["host_hit_tokens"] != 0, host_mib > 0);
}

#[rstest]
fn the_ceiling_is_what_a_vast_pool_gives_for_every_kind_of_layer(
    #[values(
        "gemma3_text",
        "qwen3_5_text",
        "llama4_text",
        "mistral",
        "mamba",
        "deepseek_v3",
        "whisper"
    )]
    family: &str,
) {
    let folder = inputs(family, 2);
    let report = folder.json(&format!(
        "report {INPUTS} --concurrency 3 --capacity-tokens 30k --host-capacity-tokens 0"
    ));
    let vast = folder.json(&format!("replay {INPUTS} --concurrency 3 --capacity-tokens 20M"));
    assert_ne!(vast["hit_tokens"], 0);
    for field in ["input_tokens", "hit_tokens", "miss_tokens"] {
        assert_eq!(report["ceiling"][field], vast[field], "{field}");
    }
}

#[rstest]
fn a_crowded_pool_serves_every_prompt_once(
    #[values("gemma3_text", "qwen3_5_text", "llama4_text", "mistral")] family: &str,
) {
    let (folder, mut rng) = (inputs(family, 3), fastrand::Rng::with_seed(4));
    let ample = folder.json(&format!(
        "report {INPUTS} --prefill-tokens 256 --capacity-tokens 1M --host-capacity-tokens 0"
    ));
    let least = ample["in_flight_tokens"].as_u64().unwrap();
    for _ in 0..6 {
        let flags = format!(
            "--capacity-tokens {} --host-capacity-tokens {} --concurrency {} --copy-steps {}",
            rng.u64(least..least * 3 / 2),
            10_000 * rng.u64(..4),
            rng.u64(1..9),
            rng.u64(..3),
        );
        let replay = folder.json(&format!("replay {INPUTS} --prefill-tokens 256 {flags}"));
        assert_eq!(replay["input_tokens"], ample["ceiling"]["input_tokens"], "{flags}");
    }
}

#[test]
fn a_window_holds_only_one_step_of_a_long_prompt() {
    let folder = inputs("mistral", 1);
    let arguments = format!("replay {INPUTS} --capacity-tokens 1k --prefill-tokens");
    let rejected = |step| folder.json(&format!("{arguments} {step}"))["rejected"].clone();
    assert_eq!((rejected(512), rejected(8192)), (json!(0), json!(40)));
}

#[rstest]
fn the_terminal_has_every_assumption(
    #[values("replay", "report --host-capacity-tokens 0")] command: &str,
) {
    let folder = inputs("gpt_oss", 1);
    let command = format!("{command} {INPUTS} --tensor-parallel 4 --capacity-tokens 1MiB");
    let (text, json) = (folder.text(&command), folder.json(&command));
    // Two full layers, with K and V of one head in 16 bits.
    assert_eq!((&json["bytes_per_token"], &json["kv_dtype"]), (&json!(64), &json!("bfloat16")));
    let assumptions = json["assumptions"].as_array().unwrap().iter().map(|it| it.as_str().unwrap());
    let expected =
        ["names no dtype", "for each GPU", "each 2 GPUs", "window of 128", "40 requests"];
    for words in assumptions.chain(expected) {
        assert!(text.contains(words), "no {words:?} in {text}");
    }
}
