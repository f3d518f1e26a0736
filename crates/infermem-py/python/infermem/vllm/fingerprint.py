"""Digests of all that stored K and V depend on. A name or a path will not do: they get reused."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import vllm
from vllm.config import ModelConfig, VllmConfig
from vllm.config.utils import get_compile_factors, hash_factors
from vllm.v1.kv_cache_interface import KVCacheConfig

from ..errors import ConfigError
from .layout import block_layout
from .options import tier_options

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_CODE_AND_CONFIGS = (".py", ".json")
# The loaders that read the model's own files.
_FILE_LOADERS = {"auto", "hf", "mistral", "safetensors", "fastsafetensors", "pt", "gguf"}
# The settings for media that change no byte, and may differ between processes.
_MEDIA_PLUMBING = {"mm_processor_cache_gb", "mm_processor_cache_type", "mm_shm_cache_buffer_name"}


def of_files(path: str) -> str | None:
    """The digest of a file, or of the weights and configs in a folder. None if it has no weights."""
    if not (files := _files(path)):
        return None
    with ThreadPoolExecutor() as threads:
        return _digest(list(threads.map(_of_file, files)))


def stamp(path: str) -> list[tuple[int, int, int]]:
    """What changes whenever those files do, and is quick to read. Empty if there are none."""
    try:
        stats = [file.stat() for file in _files(path)]
    except OSError:
        # Someone is replacing them.
        return []
    return [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats]


def of_engine(config: VllmConfig, cache: KVCacheConfig, kernels: list[str]) -> str:
    """`kernels` is what each worker says of its device and its attention back ends."""
    models = [config.model_config]
    drafter = config.speculative_config
    if drafter is not None and drafter.draft_model_config not in (None, config.model_config):
        models.append(drafter.draft_model_config)
    weights = tier_options(config).fingerprint or [_of_weights(config, it) for it in models]
    media = config.model_config.multimodal_config
    return _digest(
        [
            vllm.__version__,
            weights,
            # The same weights may be at another path on another machine.
            [hash_factors(model.compile_factors() | {"model": None}) for model in models],
            drafter and drafter.method,
            media and hash_factors(get_compile_factors(media, _MEDIA_PLUMBING)),
            hash_factors(config.attention_config.compile_factors()),
            config.lora_config and hash_factors(config.lora_config.compile_factors()),
            config.cache_config.cache_dtype,
            cache.kv_cache_layout,
            [(group.kv_cache_specs, group.manager_config) for group in cache.kv_cache_groups],
            block_layout(cache),
            kernels,
        ]
    )


def _of_weights(config: VllmConfig, model: ModelConfig) -> str:
    digest = None
    if config.load_config.load_format in _FILE_LOADERS and not model.model_weights:
        is_local = os.path.exists(model.model)
        # On the hub, a commit names the contents of every file.
        digest = of_files(model.model) if is_local else getattr(model.revision, "resolved", None)
    if not digest:
        raise ConfigError(
            f"infermem cannot tell which weights {model.model} has, and a store must know. Set"
            ' "fingerprint" in kv_connector_extra_config to a text that changes whenever they do'
        )
    return digest


def _files(path: str) -> list[Path]:
    root = Path(os.path.expanduser(path))
    files = sorted(root.iterdir()) if root.is_dir() else [root]
    files = [it for it in files if it.suffix in _WEIGHTS + _CODE_AND_CONFIGS and it.is_file()]
    return files if any(file.suffix in _WEIGHTS for file in files) else []


def _of_file(file: Path) -> tuple[str, str]:
    with file.open("rb") as contents:
        return file.name, hashlib.file_digest(contents, "sha256").hexdigest()


def _digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()
