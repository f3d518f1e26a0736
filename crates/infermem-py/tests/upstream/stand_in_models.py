"""Stand-ins for the models that vLLM's scheduler tests name. The tests load no weights."""

from pathlib import Path

import transformers as hf
from tokenizers.pre_tokenizers import ByteLevel


def write_all(folder: Path) -> None:
    """Tests that run in `folder` find each of these by its name on the hub."""
    vocab = {token: index for index, token in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = hf.GPT2Tokenizer(vocab, [], extra_special_tokens={"image_token": "<image>"})
    llava = hf.LlavaConfig(
        architectures=["LlavaForConditionalGeneration"],
        text_config={"model_type": "llama", "max_position_embeddings": 4096},
        image_token_index=tokenizer.image_token_id,
    )
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 336}, crop_size=336)
    processor = hf.LlavaProcessor(
        images,
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )
    for name, parts in {
        "facebook/opt-125m": [hf.OPTConfig(architectures=["OPTForCausalLM"]), tokenizer],
        "llava-hf/llava-1.5-7b-hf": [llava, processor],
        "Qwen/Qwen3-0.6B": [hf.Qwen3Config(architectures=["Qwen3ForCausalLM"]), tokenizer],
        "Qwen/Qwen3-Next-80B-A3B-Instruct": [
            hf.Qwen3NextConfig(architectures=["Qwen3NextForCausalLM"]),
            tokenizer,
        ],
    }.items():
        for part in parts:
            part.save_pretrained(folder / name)
