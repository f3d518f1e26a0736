"""Seeded prompts that are nearly alike, so that a cache that overlooks a difference is caught."""

import random
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest

from .model import VOCABULARY

IMAGE_TOKEN = VOCABULARY
# Two images of each size, which leave the same tokens in a prompt.
IMAGE_SIZES = {"cat": 5, "dog": 5, "map": 19, "sky": 19}
TWINS = {"cat": "dog", "dog": "cat", "map": "sky", "sky": "map"}
SALTS = [None, "a", "b"]


class Item(NamedTuple):
    """A token, an image, or one prompt embedding."""

    token: int = 0
    image: str | None = None
    embedding: float = 0.0

    @property
    def tokens(self) -> list[int]:
        return [IMAGE_TOKEN] * IMAGE_SIZES[self.image] if self.image else [self.token]


@dataclass(frozen=True)
class Prompt:
    items: tuple[Item, ...]
    salt: str | None = None
    adapter: LoRARequest | None = None

    @property
    def tokens(self) -> list[int]:
        return [token for item in self.items for token in item.tokens]

    @property
    def has_embeddings(self) -> bool:
        return any(item.embedding for item in self.items)

    def followed_by(self, tokens: list[int]) -> "Prompt":
        return replace(self, items=self.items + tuple(map(Item, tokens)))

    def request(
        self,
        name: str,
        arrival: float = 0,
        priority: int = 0,
        resumable: bool = False,
        **params: object,
    ) -> EngineCoreRequest:
        """As a front end sends it. The salt is also in the parameters, for the worker to see."""
        request = EngineCoreRequest(
            name,
            np.array(self.tokens, np.int32),
            mm_features=[],
            sampling_params=SamplingParams(extra_args={"salt": self.salt}, **params),
            pooling_params=None,
            arrival_time=arrival,
            lora_request=self.adapter,
            cache_salt=self.salt,
            data_parallel_rank=None,
            priority=priority,
            resumable=resumable,
        )
        rows = []
        for item in self.items:
            if item.image:
                span = PlaceholderRange(len(rows), len(item.tokens))
                request.mm_features.append(MultiModalFeatureSpec(None, "image", item.image, span))
            rows += [item.embedding] * len(item.tokens)
        if self.has_embeddings:
            request.prompt_embeds = torch.tensor(rows)[:, None].repeat(1, 4)
            if all(rows):
                request.prompt_token_ids = None
            else:
                request.prompt_is_token_ids = [not row for row in rows]
        return request


class Prompts:
    """Makes new prompts, mostly from those that it has been told to remember."""

    def __init__(self, rng: random.Random, max_tokens: int) -> None:
        self.rng, self.max_tokens = rng, max_tokens
        self.past = []
        # The latest load of each name.
        self.adapters: dict[str, LoRARequest] = {}

    def next(self) -> Prompt:
        rng = self.rng
        if not self.past or rng.random() < 0.15:
            prompt = self.fresh()
        else:
            # Recent prompts are still on the device, and older ones may be in a tier.
            prompt = self.vary(rng.choice(self.past[-rng.choice([4, 12, 40]) :]))
        while len(prompt.tokens) > self.max_tokens:
            prompt = replace(prompt, items=prompt.items[: len(prompt.items) * 3 // 4])
        return replace(prompt, adapter=prompt.adapter and self.adapters[prompt.adapter.name])

    def fresh(self) -> Prompt:
        rng, items = self.rng, self.items(self.max_tokens // self.rng.choice([1, 3]))
        if rng.random() < 0.2:
            share = rng.choice([0.3, 1])
            items = tuple(
                Item(embedding=1.0 + item.token) if rng.random() < share else item for item in items
            )
        adapter = rng.choice([None, None, *self.adapters.values()])
        return Prompt(items, rng.choice([None, *SALTS]), adapter)

    def items(self, most: int) -> tuple[Item, ...]:
        rng = self.rng
        images = rng.choice([0, 0, 0.06])
        return tuple(
            Item(image=rng.choice(list(IMAGE_SIZES)))
            if rng.random() < images
            else Item(rng.randrange(VOCABULARY))
            for _ in range(rng.randint(1, most))
        )

    def vary(self, prompt: Prompt) -> Prompt:
        rng, items = self.rng, prompt.items
        cut = rng.randint(1, len(items))
        special = [i for i, item in enumerate(items) if item.image or item.embedding]
        match rng.randrange(10):
            case 0:
                return replace(prompt, salt=rng.choice(SALTS))
            case 1:
                return replace(prompt, adapter=rng.choice([None, *self.adapters.values()]))
            case 2 | 3 if special:
                index = rng.choice(special)
                return replace(
                    prompt, items=(*items[:index], twin(items[index]), *items[index + 1 :])
                )
            case 4:
                return replace(prompt, items=items[:cut])
            case 5 | 6:
                return replace(prompt, items=items[:cut] + self.items(30))
            case 7 | 8:
                return replace(prompt, items=items + self.items(30))
        return prompt


def twin(item: Item) -> Item:
    """Another image or embedding with the same tokens."""
    return Item(image=TWINS[item.image]) if item.image else Item(embedding=-item.embedding)
