//! The model families that are known, with the defaults that transformers 5.27 gives each.
//!
//! To add a family, add a row. Check it against what transformers really caches: a config class
//! does not show everything that its model keeps.

use super::{
    attention::Heads,
    error::{HfConfigError, Result, invalid},
    order::{
        self,
        LayerOrder::{self, Cycle, Every, FullAt, Listed, Rule},
        Role::{self, Full, FullAndState, Window},
    },
    state::State,
    unread::is_in,
};

#[derive(Clone, Copy)]
pub(super) struct Family {
    /// Its values of `model_type`, with spaces between them.
    names: &'static str,
    /// The defaults of [`SIZE_KEYS`]; 0 where there is none.
    sizes: [usize; 5],
    /// The defaults of other keys.
    defaults: &'static [(&'static str, usize)],
    pub(super) order: LayerOrder,
    pub(super) heads: Heads,
    pub(super) state: Option<State>,
    /// An assumption that holds for the whole family.
    pub(super) caveat: Option<&'static str>,
}

pub(super) const SIZE_KEYS: [&str; 5] =
    ["num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim"];

/// How a family that is not in the table is read.
pub(super) const UNKNOWN: Family = family("", NONE, Rule(order::unknown)).state(State::DeltaNet);

const ENCODERS: &str = "albert bert clip clip_text_model deberta deberta-v2 distilbert electra \
    modernbert mpnet nomic_bert roberta siglip_text_model vit wav2vec2 xlm-roberta";

/// Families whose keys look usual though their caches are not, and why they are refused.
const REFUSED: [(&str, &str); 2] = [
    ("rwkv rwkv5 rwkv6 rwkv7 xlstm zaya", "the sizes of its states are not known"),
    ("blt dory hrm_text idefics iquestloopcoder ouro", "it has more caches than layers"),
];

impl Family {
    /// The family, if it is known. A multimodal model's name also finds its language model.
    pub(super) fn named(model_type: &str) -> Result<Option<Self>> {
        if is_in(ENCODERS, model_type) {
            let expected = "a model that generates tokens: an encoder keeps no cache".into();
            return Err(invalid(("model_type", &model_type.into()), expected));
        }
        if let Some(&(_, reason)) = REFUSED.iter().find(|(names, _)| is_in(names, model_type)) {
            let family = format!("\"{model_type}\"");
            return Err(HfConfigError::Family { family, reason: reason.into() });
        }
        Ok(["", "_text", "_text_model"].iter().find_map(|suffix| {
            let name = format!("{model_type}{suffix}");
            FAMILIES.iter().find(|family| is_in(family.names, &name)).copied()
        }))
    }

    pub(super) fn is_known(&self) -> bool {
        !self.names.is_empty()
    }

    /// Whether the family's code reads a key that most families ignore. It does if its row gives
    /// the key a default. A family that is not known is taken to read them all.
    pub(super) fn reads(&self, key: &str) -> bool {
        !self.is_known() || self.defaults.iter().any(|(known, _)| *known == key)
    }

    pub(super) fn all_defaults(&self) -> Vec<(&'static str, usize)> {
        let sizes = SIZE_KEYS.into_iter().zip(self.sizes).filter(|&(_, size)| size > 0);
        sizes.chain(self.defaults.iter().copied()).collect()
    }

    const fn defaults(self, defaults: &'static [(&'static str, usize)]) -> Self {
        Self { defaults, ..self }
    }

    const fn caveat(self, caveat: &'static str) -> Self {
        Self { caveat: Some(caveat), ..self }
    }

    const fn heads(self, heads: Heads) -> Self {
        Self { heads, ..self }
    }

    const fn state(self, state: State) -> Self {
        Self { state: Some(state), ..self }
    }
}

const fn family(names: &'static str, sizes: [usize; 5], order: LayerOrder) -> Family {
    Family { names, sizes, defaults: &[], order, heads: Heads::Usual, state: None, caveat: None }
}

/// For families whose code comes with their weights, so that transformers has no defaults.
const NONE: [usize; 5] = [0; 5];
const LLAMA: [usize; 5] = [32, 4096, 32, 0, 0];

const FULL: LayerOrder = Cycle(&[Full]);
const SLIDING: LayerOrder = Cycle(&[Window]);
const RECURRENT: LayerOrder = Cycle(&[Role::State]);
const ONE_TO_THREE: LayerOrder = Cycle(&[Full, Window, Window, Window]);
const THREE_TO_ONE: LayerOrder = Cycle(&[Window, Window, Window, Full]);
const FOUR_TO_ONE: LayerOrder = Cycle(&[Window, Window, Window, Window, Full]);
const PATTERN: LayerOrder = Every("sliding_window_pattern", Window);
const INTERVAL: LayerOrder = Every("full_attention_interval", Role::State);

const WINDOW: &str = "sliding_window";
const RANK: &str = "kv_lora_rank";
const ROPE: &str = "qk_rope_head_dim";
const INDEX: &str = "index_head_dim";
const STATE: &str = "mamba_d_state";
const GROUPS: &str = "mamba_n_groups";

const NO_WINDOW: (&str, usize) = ("use_sliding_window", 0);
const CROSS: (&str, usize) = ("is_encoder_decoder", 1);
const CONV: (&str, usize) = ("mamba_d_conv", 4);
const EXPAND: (&str, usize) = ("mamba_expand", 2);
const QWEN3_NEXT: &[(&str, usize)] = &[
    ("full_attention_interval", 4),
    ("linear_conv_kernel_dim", 4),
    ("linear_key_head_dim", 128),
    ("linear_num_key_heads", 16),
    ("linear_num_value_heads", 32),
    ("linear_value_head_dim", 128),
];

/// The sizes are layers, hidden size, heads, KV heads and head size.
#[rustfmt::skip]
const FAMILIES: &[Family] = &[
    // Full attention in every layer.
    family("llama apertus apertus1p5_text aria_text deepseek_ocr2_text", LLAMA, FULL),
    family("granite granite4_vision_text granitemoe granitemoeshared", LLAMA, FULL),
    family("hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl_text hyperclovax", LLAMA, FULL),
    family("olmo olmo2 flex_olmo", LLAMA, FULL),
    family("arcee gpt_neox_japanese", [32, 2560, 32, 0, 0], FULL),
    family("biogpt xglm", [24, 1024, 16, 0, 0], FULL),
    family("bitnet", [30, 2560, 20, 5, 0], FULL),
    family("bloom", [2, 64, 8, 0, 0], FULL),
    family("chameleon", [32, 4096, 32, 32, 0], FULL),
    family("codegen gptj", [28, 4096, 16, 0, 0], FULL),
    family("cohere", [40, 8192, 64, 0, 0], FULL),
    family("cosmos3_edge_text", [28, 2048, 16, 8, 128], FULL),
    family("diffllama", [16, 2048, 32, 0, 0], FULL),
    family("emu3_text_model exaone", [32, 4096, 32, 8, 0], FULL),
    family("ernie4_5 paddleocr_vl_text", [18, 1024, 16, 2, 128], FULL),
    family("ernie4_5_moe ernie4_5_vl_moe_text", [28, 2560, 20, 4, 0], FULL),
    family("gemma", [28, 3072, 16, 16, 256], FULL),
    family("glm glm4", [40, 4096, 32, 2, 128], FULL),
    family("glm4_moe glm4v_moe_text", [46, 4096, 96, 8, 0], FULL),
    family("glm4v_text", [40, 4096, 32, 2, 0], FULL),
    family("glm_ocr_text", [16, 1024, 16, 8, 0], FULL),
    family("gpt2 opt", [12, 768, 12, 0, 0], FULL),
    family("gpt_neox", [44, 6144, 64, 0, 0], FULL),
    family("granite_docling_text", [28, 1024, 16, 4, 0], FULL),
    family("helium", [24, 2560, 20, 20, 128], FULL),
    family("hy_v3", [80, 4096, 64, 8, 128], FULL),
    family("internlm3", [48, 4096, 32, 2, 128], FULL),
    family("iquestcoder", [80, 5120, 40, 8, 128], FULL),
    family("jais2", [32, 3328, 26, 0, 0], FULL),
    family("jetmoe", [12, 2048, 0, 16, 128], FULL),
    family("minicpm5_moe", [28, 2048, 32, 2, 128], FULL),
    family("molmo2_text", [36, 4096, 32, 8, 128], FULL),
    family("nanochat", [12, 768, 6, 0, 0], FULL),
    family("nemotron", [32, 6144, 48, 0, 0], FULL),
    family("olmoe", [16, 2048, 16, 0, 0], FULL),
    family("param2moe", [21, 2048, 32, 8, 64], FULL),
    family("persimmon", [36, 4096, 64, 0, 0], FULL),
    family("phi", [24, 2048, 32, 0, 0], FULL),
    family("sarvam_moe", [19, 4096, 64, 4, 64], FULL),
    family("seed_oss", [64, 4096, 80, 8, 128], FULL),
    family("solar_open", [48, 4096, 64, 8, 128], FULL),
    family("stablelm", [32, 2560, 32, 32, 0], FULL),
    family("mpt", [24, 2048, 16, 0, 0], FULL),
    family("dbrx", [24, 2048, 16, 1, 0], FULL),
    family("falcon", [32, 4544, 71, 0, 0], FULL).defaults(&[("multi_query", 1)]),
    family("gpt_bigcode", [12, 768, 12, 0, 0], FULL).defaults(&[("multi_query", 1)]),
    family("minimax_m2", [62, 3072, 48, 8, 128], Rule(order::minimax_m2)),
    family("baichuan bailing_moe deepseek internlm internlm2", NONE, FULL),
    family("chatglm", NONE, FULL).defaults(&[("multi_query_attention", 0)]),
    family("minicpm molmo openelm orion phi-msft qwen solar", NONE, FULL),
    family("RefinedWeb RefinedWebModel", NONE, FULL).defaults(&[("multi_query", 0)]),
    family("deci nemotron-nas nemotron_nas", NONE, Rule(order::nemotron_nas)).heads(Heads::ByBlock),
    // A window in every layer, if the config has one.
    family("mistral ministral", [32, 4096, 32, 8, 0], SLIDING).defaults(&[(WINDOW, 4096)]),
    family("ministral3", [34, 4096, 32, 8, 128], SLIDING),
    family("mixtral phimoe", [32, 4096, 32, 8, 0], SLIDING),
    family("phi3", [32, 3072, 32, 0, 0], SLIDING),
    family("phi4_multimodal", [32, 3072, 32, 8, 0], SLIDING),
    family("starcoder2", [30, 3072, 24, 2, 0], SLIDING),
    family("phi3_v phi4 phi4mm", NONE, SLIDING),
    // Windows or chunks in some layers.
    family("mimo", NONE, Rule(order::qwen)).defaults(&[NO_WINDOW]),
    family("qwen2", [32, 4096, 32, 32, 0], Rule(order::qwen))
        .defaults(&[(WINDOW, 4096), NO_WINDOW, ("max_window_layers", 28)]),
    family("qwen3", [32, 4096, 32, 32, 128], Rule(order::qwen))
        .defaults(&[(WINDOW, 4096), NO_WINDOW, ("max_window_layers", 28)]),
    family("qwen2_vl_text qwen2_5_vl_text", [80, 8192, 64, 8, 0], Rule(order::qwen))
        .defaults(&[(WINDOW, 4096), NO_WINDOW, ("max_window_layers", 80)]),
    family("qwen2_5_omni_text", [28, 3584, 28, 4, 0], Rule(order::qwen))
        .defaults(&[(WINDOW, 32768), NO_WINDOW, ("max_window_layers", 28)]),
    family("qwen3_vl_text", [32, 4096, 32, 32, 128], Rule(order::qwen)).defaults(&[NO_WINDOW]),
    family("qwen3_vl_moe_text", [24, 2048, 16, 16, 0], Rule(order::qwen)).defaults(&[NO_WINDOW]),
    family("dots1", [62, 4608, 32, 32, 0], Rule(order::qwen))
        .defaults(&[(WINDOW, 4096), ("max_window_layers", 62)]),
    family("qwen2_moe", [24, 2048, 16, 16, 0], Rule(order::qwen2_moe))
        .defaults(&[(WINDOW, 4096), NO_WINDOW, ("max_window_layers", 28)]),
    family("qwen3_moe", [24, 2048, 32, 4, 0], Rule(order::qwen3_moe))
        .defaults(&[(WINDOW, 4096), NO_WINDOW]),
    family("qwen3_omni_moe_text", [28, 2048, 28, 4, 0], Rule(order::qwen3_moe)),
    family("gemma2 vaultgemma", [26, 2304, 8, 4, 256], Cycle(&[Window, Full]))
        .defaults(&[(WINDOW, 4096)]),
    family("gpt_oss", [36, 2880, 64, 8, 64], Cycle(&[Window, Full])).defaults(&[(WINDOW, 128)]),
    family("gemma3_text", [26, 2304, 8, 4, 256], PATTERN)
        .defaults(&[(WINDOW, 4096), ("sliding_window_pattern", 6)]),
    family("gemma3n_text", [35, 2048, 8, 2, 256], FOUR_TO_ONE)
        .defaults(&[(WINDOW, 512), ("num_kv_shared_layers", 15)]),
    family("kolibri1", [50, 2560, 48, 4, 128], FOUR_TO_ONE).defaults(&[(WINDOW, 513)]),
    family("gemma4_text", [30, 2304, 8, 4, 256], Rule(order::gemma4))
        .heads(Heads::WiderInFull)
        .defaults(&[(WINDOW, 512), ("global_head_dim", 512), ("num_kv_shared_layers", 0)]),
    family("gemma4_unified_text", [30, 2304, 8, 4, 256], Rule(order::gemma4))
        .heads(Heads::WiderInFull)
        .defaults(&[(WINDOW, 1024), ("global_head_dim", 512), ("num_kv_shared_layers", 0)]),
    family("beam", [52, 5120, 48, 8, 128], Rule(order::gemma4)).defaults(&[(WINDOW, 512)]),
    family("cohere2", [40, 8192, 64, 0, 0], PATTERN)
        .defaults(&[(WINDOW, 4096), ("sliding_window_pattern", 4)]),
    family("exaone4 exaone_moe", [32, 4096, 32, 32, 0], Rule(order::exaone))
        .defaults(&[(WINDOW, 4096), ("sliding_window_pattern", 4)]),
    family("afmoe", [32, 2048, 16, 0, 128], Every("global_attn_every_n_layers", Window))
        .defaults(&[(WINDOW, 1024), ("global_attn_every_n_layers", 4)]),
    family("ergo", [64, 8192, 64, 8, 0], Every("global_attention_every_n_layers", Window))
        .defaults(&[(WINDOW, 512), ("global_attention_every_n_layers", 4)]),
    family("olmo3", [32, 4096, 32, 0, 0], THREE_TO_ONE).defaults(&[(WINDOW, 4096)]),
    family("cwm", [64, 6144, 48, 8, 128], ONE_TO_THREE).defaults(&[(WINDOW, 8192)]),
    family("granite_swa", [24, 2560, 20, 4, 0], ONE_TO_THREE).defaults(&[(WINDOW, 128)]),
    family("granitemoe_swa", [32, 4096, 32, 0, 0], ONE_TO_THREE).defaults(&[(WINDOW, 128)]),
    family("muse_glimmer_text", [52, 6656, 32, 2, 128], Rule(order::muse))
        .defaults(&[(WINDOW, 2048)]),
    family("laguna", [40, 2048, 48, 8, 128], FULL).defaults(&[(WINDOW, 512)]),
    family("mellum", [28, 2304, 32, 4, 128], FULL).defaults(&[(WINDOW, 1024)]),
    family("step3p5", [45, 4096, 64, 8, 128], FULL),
    family("cohere2_moe", [40, 8192, 64, 0, 128], Listed).defaults(&[(WINDOW, 4096)]),
    family("flint", [49, 2048, 32, 4, 128], Listed).defaults(&[(WINDOW, 513)]),
    family("smollm3", [36, 2048, 16, 4, 0], Rule(order::smollm3))
        .defaults(&[NO_WINDOW, ("no_rope_layer_interval", 4)]),
    family("gpt_neo", [24, 2048, 16, 0, 0], Rule(order::gpt_neo)).defaults(&[(WINDOW, 256)]),
    family("t5_gemma_module", [26, 2304, 8, 4, 256], Cycle(&[Window, Full]))
        .defaults(&[(WINDOW, 4096)]),
    family("llama4_text", [48, 5120, 40, 8, 128], Rule(order::llama4))
        .defaults(&[("attention_chunk_size", 8192), ("no_rope_layer_interval", 4)]),
    family("mimo_v2_flash mimo_v2", [48, 4096, 64, 4, 192], Rule(order::mimo))
        .heads(Heads::TwiceInWindows)
        .defaults(&[(WINDOW, 129), ("v_head_dim", 128)]),
    // Multi-head latent attention.
    family("deepseek_v2", [32, 4096, 32, 0, 0], FULL).defaults(&[(RANK, 512), (ROPE, 64)]),
    family("deepseek_v3 kimi_k2", [61, 7168, 128, 0, 0], FULL).defaults(&[(RANK, 512), (ROPE, 64)]),
    family("axk1", [61, 7168, 64, 0, 0], FULL).defaults(&[(RANK, 512), (ROPE, 64)]),
    family("glm4_moe_lite", [47, 2048, 20, 0, 0], FULL).defaults(&[(RANK, 512), (ROPE, 64)]),
    family("minicpm3", [62, 2560, 40, 0, 0], FULL).defaults(&[(RANK, 256), (ROPE, 32)])
        .caveat("the engine is taken to keep the latent, though vLLM keeps every head's K and V"),
    family("mistral4", [36, 4096, 32, 0, 0], FULL).defaults(&[(RANK, 256), (ROPE, 64)]),
    family("sarvam_mla", [32, 4096, 64, 0, 0], FULL).defaults(&[(RANK, 512), (ROPE, 64)]),
    family("youtu", [32, 2048, 16, 0, 0], FULL).defaults(&[(RANK, 512), (ROPE, 64)]),
    family("deepseek_v32", [61, 7168, 128, 0, 0], FULL)
        .defaults(&[(RANK, 512), (ROPE, 64), (INDEX, 128)]),
    family("glm_moe_dsa", [78, 6144, 64, 0, 0], FULL)
        .defaults(&[(RANK, 512), (ROPE, 64), (INDEX, 128)]),
    family("axk2", [48, 2048, 32, 0, 0], FULL).defaults(&[(RANK, 128), (ROPE, 32), (INDEX, 128)]),
    family("longcat_flash", [56, 6144, 64, 0, 0], FULL).heads(Heads::TwoAttentions)
        .defaults(&[(RANK, 512), (ROPE, 64)]),
    family("deepseek_v4", [43, 4096, 64, 1, 512], Rule(order::deepseek_v4)).heads(Heads::OneVector)
        .defaults(&[(WINDOW, 128), (INDEX, 128)]),
    // Recurrent layers.
    family("mamba falcon_mamba", [32, 768, 0, 0, 0], RECURRENT).state(State::Mamba)
        .defaults(&[(STATE, 16), CONV, EXPAND]),
    family("mamba2", [64, 4096, 0, 0, 0], RECURRENT).state(State::Mamba2)
        .defaults(&[(STATE, 128), CONV, EXPAND, (GROUPS, 8)]),
    family("jamba", [32, 4096, 32, 8, 0], Rule(order::jamba)).state(State::Jamba)
        .defaults(&[(STATE, 16), CONV, EXPAND, ("attn_layer_period", 8),
            ("attn_layer_offset", 4)]),
    family("zamba", [76, 3712, 16, 16, 0], Rule(order::zamba)).state(State::Jamba)
        .heads(Heads::TwiceAsWide)
        .defaults(&[(STATE, 16), CONV, EXPAND, ("attn_layer_period", 6),
            ("attn_layer_offset", 4)]),
    family("zamba2", [54, 2560, 32, 0, 0], Listed).state(State::Mamba2).heads(Heads::TwiceAsWide)
        .defaults(&[(STATE, 64), CONV, EXPAND, (GROUPS, 1)]),
    family("bamba", [32, 4096, 32, 8, 0], FullAt("attn_layer_indices")).state(State::Mamba2)
        .defaults(&[(STATE, 256), CONV, EXPAND, (GROUPS, 1)]),
    family("granitemoehybrid", [32, 4096, 32, 0, 0], FullAt("attn_layer_indices")).state(State::Mamba2)
        .defaults(&[(STATE, 256), CONV, EXPAND, (GROUPS, 1)]),
    family("falcon_h1", [32, 4096, 32, 8, 0], Cycle(&[FullAndState])).state(State::Mamba2)
        .defaults(&[(STATE, 256), CONV, EXPAND, (GROUPS, 1), ("mamba_d_ssm", 1024)]),
    family("nemotron_h", [0, 4096, 32, 8, 128], Rule(order::nemotron_h)).state(State::Mamba2)
        .defaults(&[(STATE, 128), CONV, (GROUPS, 8), ("mamba_num_heads", 128), ("mamba_head_dim", 64)]),
    family("qwen3_next", [48, 2048, 16, 2, 256], INTERVAL).state(State::DeltaNet)
        .defaults(QWEN3_NEXT),
    family("qwen3_5_text", [32, 4096, 16, 4, 256], INTERVAL).state(State::DeltaNet)
        .defaults(QWEN3_NEXT),
    family("qwen3_5_moe_text", [40, 2048, 16, 2, 256], INTERVAL).state(State::DeltaNet)
        .defaults(QWEN3_NEXT),
    family("olmo_hybrid", [32, 3840, 30, 0, 0], Listed).state(State::DeltaNet)
        .defaults(&[("linear_conv_kernel_dim", 4)]),
    family("kimi_linear", [27, 2304, 32, 0, 0], Rule(order::kimi_linear)).state(State::Kimi)
        .defaults(&[(RANK, 512), (ROPE, 64), ("linear_head_dim", 128), ("linear_num_heads", 32),
            ("linear_conv_kernel_dim", 4)]),
    family("minimax", [32, 4096, 32, 8, 0], Rule(order::minimax)).state(State::Lightning),
    family("minimax_m1 minimax_text_01", NONE, Rule(order::minimax)).state(State::Lightning),
    family("lfm2", [32, 2560, 32, 8, 0], Rule(order::lfm2)).state(State::Convolution)
        .defaults(&[("conv_L_cache", 3)]),
    family("lfm2_moe", [32, 2048, 32, 8, 0], Rule(order::lfm2)).state(State::Convolution)
        .defaults(&[("conv_L_cache", 3)]),
    family("recurrent_gemma", [26, 2560, 10, 0, 0], Rule(order::recurrent_gemma)).state(State::Griffin)
        .defaults(&[(WINDOW, 2048), ("conv1d_width", 4)]),
    // Cross attention.
    family("mllama_text_model", [40, 4096, 32, 8, 0], Rule(order::mllama)),
    family("whisper", [4, 384, 6, 0, 0], FULL).defaults(&[CROSS]),
    family("bart mbart marian m2m_100 pegasus", [12, 1024, 16, 0, 0], FULL).defaults(&[CROSS]),
    family("blenderbot", [24, 2560, 32, 0, 0], FULL).defaults(&[CROSS]),
    family("t5", [6, 512, 8, 0, 64], FULL).defaults(&[CROSS]),
    family("mt5 umt5", [8, 512, 6, 0, 64], FULL).defaults(&[CROSS]),
];
