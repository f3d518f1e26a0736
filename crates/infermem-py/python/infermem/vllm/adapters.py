"""Which weights each LoRA has in the workers. Neither its name nor its path tells."""

import secrets
from dataclasses import dataclass

from vllm.lora.request import LoRARequest

from .. import Adapter, Translator
from . import fingerprint


@dataclass(frozen=True)
class _Loaded:
    adapter: Adapter
    # The state of its files when it got that identity.
    stamp: object
    # False if the files have changed, and the workers may or may not have read them since.
    matches_files: bool


class Adapters:
    """Gives each load of an adapter a digest.

    For stores, that is the digest of its files, as long as the workers are sure to have those. Any
    other digest is random, which is safe too: it only keeps the blocks to this load.
    """

    def __init__(self, has_stores: bool, translator: Translator | None) -> None:
        self._has_stores, self._translator = has_stores, translator
        self._loaded: dict[tuple[int, str, str], _Loaded] = {}

    def identify(self, lora: LoRARequest) -> Adapter:
        loaded = self._loaded.get(_key(lora))
        if loaded is None:
            return self._rename(lora, matches_files=True)
        # A worker reads the files again whenever it has evicted the adapter.
        if self._has_stores and loaded.stamp != fingerprint.stamp(lora.lora_path):
            return self._rename(lora, matches_files=False)
        return loaded.adapter

    def note_load(self, lora: LoRARequest) -> bool:
        """The workers were told to load it. Tells whether they may now have other weights."""
        loaded, stamp = self._loaded.get(_key(lora)), fingerprint.stamp(lora.lora_path)
        if loaded is not None and loaded.matches_files and stamp and loaded.stamp == stamp:
            return False
        # They keep the weights that they have, unless it is loaded in place.
        self._rename(lora, matches_files=loaded is None or lora.load_inplace)
        return loaded is not None

    def _rename(self, lora: LoRARequest, matches_files: bool) -> Adapter:
        path = lora.lora_path
        stamp = fingerprint.stamp(path)
        digest = fingerprint.of_files(path) if self._has_stores and matches_files else None
        adapter = Adapter(lora.lora_name, digest or secrets.token_hex())
        self._loaded[_key(lora)] = _Loaded(adapter, stamp, matches_files)
        if self._translator is not None:
            self._translator.set_adapter_path(adapter, path)
        return adapter


def _key(lora: LoRARequest) -> tuple[int, str, str]:
    return lora.lora_int_id, lora.lora_name, lora.lora_path
