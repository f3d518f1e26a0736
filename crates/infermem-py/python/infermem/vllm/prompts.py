"""A request's tokens, and all else that its K and V depend on."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

import torch
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.v1.request import Request

from .. import Media, Prompt
from .adapters import Adapters


def tokens(request: Request, start: int, end: int) -> memoryview:
    """A copy, since vLLM could not append to an array that is being viewed. Some models have
    negative placeholders, so the ids are read as unsigned."""
    return memoryview(memoryview(request._all_token_ids)[start:end].tobytes()).cast("I")


class Prompts:
    """Makes infermem's prompts from vLLM's requests."""

    def __init__(self, block_size: int, has_bidirectional_media: bool, adapters: Adapters) -> None:
        self._block_size = block_size
        self._has_bidirectional_media = has_bidirectional_media
        self._adapters = adapters
        # A request that waits is looked up at every step, and hashing its embeddings is slow.
        self._embeddings: WeakKeyDictionary[Request, list[Media]] = WeakKeyDictionary()

    def prompt(self, request: Request, max_hit_tokens: int | None = None) -> Prompt:
        lora, salt = request.lora_request, request.cache_salt
        return Prompt(
            tokens(request, 0, request.num_tokens),
            adapter=self._adapters.identify(lora) if lora else None,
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
