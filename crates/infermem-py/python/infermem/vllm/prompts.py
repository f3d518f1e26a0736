"""A request's tokens, and all else that its K and V depend on."""

import secrets
from collections.abc import Iterable
from weakref import WeakKeyDictionary

import torch
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.v1.request import Request

from .. import Adapter, Media, Prompt
from . import fingerprint


def tokens(request: Request, start: int, end: int) -> memoryview:
    """A copy, since vLLM could not append to an array that is being viewed. Some models have
    negative placeholders, so the ids are read as unsigned."""
    return memoryview(memoryview(request._all_token_ids)[start:end].tobytes()).cast("I")


class Prompts:
    """Makes infermem's prompts from vLLM's requests."""

    def __init__(self, block_size: int, has_bidirectional_media: bool, has_stores: bool) -> None:
        self._block_size = block_size
        self._has_bidirectional_media = has_bidirectional_media
        self._has_stores = has_stores
        self._adapter_digests: dict[tuple[int, str], str] = {}
        # A request that waits is looked up at every step, and hashing its embeddings is slow.
        self._embeddings: WeakKeyDictionary[Request, list[Media]] = WeakKeyDictionary()

    def prompt(self, request: Request, max_hit_tokens: int | None = None) -> Prompt:
        lora, salt = request.lora_request, request.cache_salt
        return Prompt(
            tokens(request, 0, request.num_tokens),
            adapter=Adapter(lora.lora_name, self._adapter_digest(lora)) if lora else None,
            salt=_utf8(salt) if salt else None,
            media=self.media(request, request.mm_features) + self._embedding_spans(request),
            resumed=request.num_preemptions > 0,
            max_hit_tokens=request.get_max_cache_hit_length(max_hit_tokens),
        )

    def media(self, request: Request, features: Iterable[MultiModalFeatureSpec]) -> list[Media]:
        media = []
        for feature in features:
            start = feature.mm_position.offset
            end = min(start + feature.mm_position.length, request.num_tokens)
            if start < end:
                digest = _utf8(feature.identifier)
                media.append(Media(start, end, digest, bidirectional=self._has_bidirectional_media))
        return media

    def reload_adapter(self, lora: LoRARequest) -> None:
        """Notes that the workers have read the adapter's files anew."""
        self._adapter_digests.pop((lora.lora_int_id, lora.lora_path), None)
        self._adapter_digest(lora)

    def _adapter_digest(self, lora: LoRARequest) -> str:
        key = (lora.lora_int_id, lora.lora_path)
        if key not in self._adapter_digests:
            # A random digest is safe too: it only keeps the blocks to this load of the adapter.
            of_files = fingerprint.of_files(lora.lora_path) if self._has_stores else None
            self._adapter_digests[key] = of_files or secrets.token_hex()
        return self._adapter_digests[key]

    def _embedding_spans(self, request: Request) -> list[Media]:
        if request.prompt_embeds is None:
            return []
        if request not in self._embeddings:
            rows = request.prompt_embeds.detach().cpu().contiguous().view(torch.uint8)
            self._embeddings[request] = Media.embeddings(rows, self._block_size)
        return self._embeddings[request]


def _utf8(text: str) -> bytes:
    # JSON can carry half of a surrogate pair, and a client's text must not stop the engine.
    return text.encode(errors="surrogatepass")
