//! Llama's forward pass in f64, a token at a time, with no pages and none of the engine's code.

use std::f64::consts::TAU;

use crate::tiny::Tiny;

type Vector = Vec<f64>;

/// The greedy continuation of `prompt`.
pub fn generate(model: &Tiny, prompt: &[u32], num_tokens: usize) -> Vec<u32> {
    extend(model, prompt, num_tokens, |logits, _| {
        let mut order: Vec<usize> = (0..logits.len()).collect();
        order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        let margin = logits[order[0]] - logits[order[1]];
        assert!(margin > 1e-4, "f32 cannot settle a margin of {margin}: use another seed");
        order[0]
    })
}

/// A continuation at temperature 1, with the documented draws for a seed, a request and a sample.
pub fn sample(model: &Tiny, prompt: &[u32], num_tokens: usize, key: [u64; 3]) -> Vec<u32> {
    extend(model, prompt, num_tokens, |logits, position| {
        let mut x = 0u64;
        for part in key.into_iter().chain([position as u64]) {
            x = (x ^ part).wrapping_add(0x9e37_79b9_7f4a_7c15);
            for (shift, factor) in
                [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)]
            {
                x = (x ^ (x >> shift)).wrapping_mul(factor);
            }
        }
        let mut rest = x as f64 / 2f64.powi(64);
        let is_drawn = |probability: &f64| {
            rest -= probability;
            assert!(rest.abs() > 1e-5, "f32 cannot settle a margin of {rest}: use another seed");
            rest < 0.0
        };
        softmax(logits, 1.0).iter().position(is_drawn).unwrap()
    })
}

/// The probability of each token after `prompt`.
pub fn probabilities(model: &Tiny, prompt: &[u32], temperature: f64) -> Vector {
    let mut past = vec![Vec::new(); model.size("num_hidden_layers")];
    let logits = prompt.iter().fold(Vec::new(), |_, &token| forward(model, token, &mut past));
    softmax(&logits, temperature)
}

fn softmax(logits: &[f64], temperature: f64) -> Vector {
    let weights = logits.iter().map(|logit| (logit / temperature).exp());
    let total: f64 = weights.clone().sum();
    weights.map(|weight| weight / total).collect()
}

/// Continues `prompt` with what `choose` makes of the logits for each position.
fn extend(
    model: &Tiny,
    prompt: &[u32],
    num_tokens: usize,
    choose: impl Fn(&[f64], usize) -> usize,
) -> Vec<u32> {
    let mut past = vec![Vec::new(); model.size("num_hidden_layers")];
    let mut tokens = prompt.to_vec();
    for position in 0..prompt.len() + num_tokens - 1 {
        let logits = forward(model, tokens[position], &mut past);
        if position + 1 == tokens.len() {
            tokens.push(choose(&logits, tokens.len()) as u32);
        }
    }
    tokens.split_off(prompt.len())
}

/// The logits after `token`. `past` has each layer's key and value at every earlier position.
fn forward(model: &Tiny, token: u32, past: &mut [Vec<(Vector, Vector)>]) -> Vector {
    let weight = |name: &str| -> Vector {
        model.tensors[&format!("{name}.weight")].1.iter().map(|value| value.to_f64()).collect()
    };
    let linear = |name: &str, x: &[f64]| -> Vector {
        weight(name).chunks(x.len()).map(|row| dot(row, x)).collect()
    };
    let norm = |name: &str, x: &[f64]| -> Vector {
        let epsilon = model.config["rms_norm_eps"].as_f64().unwrap();
        let rms = (dot(x, x) / x.len() as f64 + epsilon).sqrt();
        x.iter().zip(weight(name)).map(|(x, weight)| x / rms * weight).collect()
    };
    let (hidden, dim) = (model.size("hidden_size"), model.size("head_dim"));
    let group = model.size("num_attention_heads") / model.size("num_key_value_heads");

    let mut x = weight("model.embed_tokens")[token as usize * hidden..][..hidden].to_vec();
    for (layer, past) in past.iter_mut().enumerate() {
        let name = |part| format!("model.layers.{layer}.{part}");
        let h = norm(&name("input_layernorm"), &x);
        let queries = rotate(model, &linear(&name("self_attn.q_proj"), &h), past.len());
        let key = rotate(model, &linear(&name("self_attn.k_proj"), &h), past.len());
        past.push((key, linear(&name("self_attn.v_proj"), &h)));

        let mut attended = Vec::new();
        for (head, query) in queries.chunks(dim).enumerate() {
            let start = head / group * dim;
            let score = |key: &[f64]| (dot(query, &key[start..]) / (dim as f64).sqrt()).exp();
            let scores: Vector = past.iter().map(|(key, _)| score(key)).collect();
            for i in start..start + dim {
                let sum: f64 = past.iter().zip(&scores).map(|((_, value), s)| s * value[i]).sum();
                attended.push(sum / scores.iter().sum::<f64>());
            }
        }
        x = add(&x, &linear(&name("self_attn.o_proj"), &attended));

        let h = norm(&name("post_attention_layernorm"), &x);
        let (gate, up) = (linear(&name("mlp.gate_proj"), &h), linear(&name("mlp.up_proj"), &h));
        let gated: Vector =
            gate.iter().zip(up).map(|(g, up)| g / (1.0 + (-g).exp()) * up).collect();
        x = add(&x, &linear(&name("mlp.down_proj"), &gated));
    }
    let tied = model.config["tie_word_embeddings"] == true;
    linear(if tied { "model.embed_tokens" } else { "lm_head" }, &norm("model.norm", &x))
}

fn rotate(model: &Tiny, x: &[f64], position: usize) -> Vector {
    let dim = model.size("head_dim");
    let rotated = |i: usize| {
        let angle = position as f64 * frequency(model, i % (dim / 2));
        let partner = if i % dim < dim / 2 { -x[i + dim / 2] } else { x[i - dim / 2] };
        x[i] * angle.cos() + partner * angle.sin()
    };
    (0..x.len()).map(rotated).collect()
}

fn frequency(model: &Tiny, pair: usize) -> f64 {
    let config = &model.config;
    let setting = |name: &str| {
        let places = [&config["rope_parameters"], &config["rope_scaling"], config];
        places.iter().find_map(|place| place[name].as_f64())
    };
    let exponent = (2 * pair) as f64 / model.size("head_dim") as f64;
    let frequency = 1.0 / setting("rope_theta").unwrap().powf(exponent);
    let Some(factor) = setting("factor") else { return frequency };
    let [low, high, context] =
        ["low_freq_factor", "high_freq_factor", "original_max_position_embeddings"]
            .map(|name| setting(name).unwrap());
    let wavelength = TAU / frequency;
    if wavelength < context / high {
        frequency
    } else if wavelength > context / low {
        frequency / factor
    } else {
        let smooth = (context / wavelength - low) / (high - low);
        (1.0 - smooth) * frequency / factor + smooth * frequency
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add(a: &[f64], b: &[f64]) -> Vector {
    a.iter().zip(b).map(|(a, b)| a + b).collect()
}
