"""Seeded models that are quick to run, and traffic for them."""

import json
import random
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel

# Not a whole number of blocks, so that a window starts inside one.
WINDOW = 48
NUM_TEXT_TOKENS = 256
SHAPE = {
    "vocab_size": NUM_TEXT_TOKENS + 64,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    # With the usual small weights, the output would hardly depend on the cache.
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
}


def text_model(folder: Path, layer_types: list[str]) -> Path:
    config = hf.Gemma3TextConfig(
        num_hidden_layers=len(layer_types),
        layer_types=layer_types,
        sliding_window=WINDOW,
        query_pre_attn_scalar=SHAPE["head_dim"],
        **SHAPE,
    )
    torch.manual_seed(0)
    hf.Gemma3ForCausalLM(config).save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return folder


def image_model(folder: Path) -> Path:
    """An image is 64 tokens, in place of each `<image>`."""
    tokenizer = _tokenizer()
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = hf.LlavaConfig(
        text_config=hf.MistralConfig(num_hidden_layers=2, sliding_window=None, **SHAPE),
        vision_config=hf.CLIPVisionConfig(
            num_hidden_layers=2, image_size=32, patch_size=4, hidden_act="relu", **vision
        ),
        image_token_index=tokenizer.image_token_id,
        initializer_range=SHAPE["initializer_range"],
    )
    torch.manual_seed(0)
    hf.LlavaForConditionalGeneration(config).save_pretrained(folder)
    # vLLM knows the names that published checkpoints have.
    file, tower = folder / "model.safetensors", "vision_tower."
    weights = load_file(file).items()
    save_file({name.replace(tower, f"{tower}vision_model."): it for name, it in weights}, file)
    hf.LlavaProcessor(
        hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    ).save_pretrained(folder)
    return folder


def adapter(folder: Path, seed: int) -> Path:
    """A LoRA adapter that changes the values of a text model's first layer."""
    rank, layer = 8, "base_model.model.model.layers.0.self_attn.v_proj"
    width = SHAPE["num_key_value_heads"] * SHAPE["head_dim"]
    torch.manual_seed(seed)
    weights = {
        f"{layer}.lora_A.weight": torch.randn(rank, SHAPE["hidden_size"]) / 4,
        f"{layer}.lora_B.weight": torch.randn(width, rank) / 4,
    }
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": rank, "lora_alpha": rank, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def text(seed: int, num_tokens: int) -> list[int]:
    return random.Random(seed).choices(range(NUM_TEXT_TOKENS), k=num_tokens)


def _tokenizer() -> hf.GPT2Tokenizer:
    """Each byte is a token."""
    vocab = {token: index for index, token in enumerate(sorted(ByteLevel.alphabet()))}
    return hf.GPT2Tokenizer(vocab, [], extra_special_tokens={"image_token": "<image>"})
