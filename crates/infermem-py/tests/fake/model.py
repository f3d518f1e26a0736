"""A model whose K and V are digests, so that attention can tell when it reads a wrong slot.

A position's digest covers all that a real K and V would depend on: the weights, the adapter's
weights and every input up to there. It covers the salt too, as no hit may cross one. Like a real
worker, the model knows only what each `SchedulerOutput` tells it.
"""

import pickle
import random
import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig
from vllm.v1.outputs import DraftTokenIds

from .engine import NUM_HEADS, Worker

VOCABULARY = 50
# vLLM keeps block 0 for padding.
NULL_BLOCK = 0
# The digest in slots that are written but must never be read.
JUNK = -1
# It holds one number, which stands for the weights.
ADAPTER_FILE = "adapter_model.safetensors"


@dataclass
class Sequence:
    """A request, as the worker knows it."""

    tokens: list[int]
    tables: list[list[int]]
    num_computed: int
    # The digest of the weights, the adapter and the salt.
    root: int
    # The image patch or prompt embedding that takes a token's place, by position.
    embeddings: dict[int, int]
    digests: list[int] = field(default_factory=list)
    drafts: list[int] = field(default_factory=list)

    def extend(self, tokens: list[int]) -> None:
        self.tokens += tokens
        for position in range(len(self.digests), len(self.tokens)):
            before = self.digests[-1] if self.digests else self.root
            embedding = self.embeddings.get(position, 0)
            self.digests.append(hash((before, self.tokens[position], embedding)))

    def truncate(self, length: int) -> None:
        del self.tokens[length:], self.digests[length:]


class Layer:
    """One layer's slots. Each holds a digest whose low byte names the rank, layer and head."""

    def __init__(
        self, name: str, tensor: torch.Tensor, group: int, params: object, tag: int
    ) -> None:
        self.name, self.group, self.params = name, group, params
        # By block, position in the block, and head.
        self.slots = tensor.view(torch.int64).squeeze(-1).transpose(1, 2).numpy()
        self.block_size = self.slots.shape[1]
        self.tags = np.arange(NUM_HEADS) + 1 + tag * NUM_HEADS

    def first_read(self, position: int) -> int:
        """The first position that the query at `position` attends to."""
        if window := getattr(self.params, "sliding_window", None):
            return max(0, position - window + 1)
        if chunk := getattr(self.params, "attention_chunk_size", None):
            return position - position % chunk
        return 0

    def locate(self, sequence: Sequence, start: int, end: int) -> tuple[Any, Any]:
        table = sequence.tables[self.group]
        assert end <= len(table) * self.block_size, f"{self.name} has no slot for {end - 1}"
        index, offset = np.divmod(np.arange(start, end), self.block_size)
        return np.array(table)[index], offset

    def encode(self, digests: list[int]) -> NDArray[np.int64]:
        return np.array(digests, np.int64)[:, None] << 8 | self.tags

    def write(self, sequence: Sequence, start: int, digests: list[int]) -> None:
        self.slots[self.locate(sequence, start, start + len(digests))] = self.encode(digests)

    def read(self, sequence: Sequence, start: int, end: int) -> NDArray[np.int64]:
        return self.slots[self.locate(sequence, start, end)]


class Model(Worker):
    def __init__(
        self, config: VllmConfig, layers: dict[str, KVCacheLayerConfig], layout: str, seed: int
    ) -> None:
        super().__init__(config, layers, layout)
        self.rng = random.Random(seed)
        # Each adapter's weights, by its number.
        self.adapters = {}
        self.weights = 0
        self.sequences = {}
        # The positions that this step computes, by request.
        self.spans = {}
        # When a session goes on, vLLM drops its last sampled token but keeps the drafter's K and V
        # for it. This maps the digest before such a token to the digests with it.
        self.dropped = defaultdict(list)
        self.seen = Counter()

    def call(self, method: str, args: object) -> object:
        """Messages are pickled, as between processes, so nothing is shared with the scheduler."""
        reply = super().call(method, pickle.loads(pickle.dumps(args)))
        return pickle.loads(pickle.dumps(reply))

    def initialize_from_config(self, plans: list[KVCacheConfig]) -> None:
        super().initialize_from_config(plans)
        self.targets, self.drafters = [], []
        tags = iter(range(self.config.parallel_config.rank * len(self.layers), 127))
        for index, group in enumerate(self.plan.kv_cache_groups):
            for name in group.layer_names:
                config = self.layers[name]
                params = config.manager_config.params
                layer = Layer(name, self.tensors[name], index, params, next(tags))
                (self.drafters if config.is_draft else self.targets).append(layer)

    def update_weights(self) -> None:
        self.weights += 1

    def add_lora(self, adapter: LoRARequest) -> bool:
        """As in vLLM, a number that is known keeps its weights unless it is loaded in place."""
        if adapter.load_inplace or adapter.lora_int_id not in self.adapters:
            weights = Path(adapter.lora_path, ADAPTER_FILE).read_text()
            self.adapters[adapter.lora_int_id] = int(weights)
        return True

    def prepare(self, step: SchedulerOutput) -> None:
        for name in step.finished_req_ids | step.preempted_req_ids:
            self.sequences.pop(name, None)
        for request in step.scheduled_new_reqs:
            self.add(request)
        cached = step.scheduled_cached_reqs
        for name, blocks, num_computed in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            sequence = self.sequences[name]
            # The scheduler counts the drafts in flight as accepted. The worker knows better.
            assert sequence.num_computed <= num_computed
            for table, more in zip(sequence.tables, blocks or (), strict=bool(blocks)):
                table += more
        for layer in self.targets + self.drafters:
            layer.slots[step.new_block_ids_to_zero or []] = 0
        self.seen["zeroed blocks"] += len(step.new_block_ids_to_zero or ())
        for source, destination in step.kv_cache_block_copies or ():
            for layer in self.targets + self.drafters:
                layer.slots[destination] = layer.slots[source]

    def add(self, request: NewRequestData) -> None:
        params, start = request.sampling_params, request.num_computed_tokens
        adapter = self.adapters[request.lora_request.lora_int_id] if request.lora_request else 0
        salt = params.extra_args["salt"]
        root = hash((self.weights, adapter, zlib.crc32((salt or "").encode())))
        sequence = Sequence([], list(request.block_ids), start, root, embeddings(request))
        sequence.extend(list(request.prefill_token_ids))
        if params.prompt_logprobs is not None:
            assert start <= (params.prompt_logprob_start or 0), "a hit skipped a prompt logprob"
            self.seen["prompt logprobs"] += 1
        assert not (start and params.skip_reading_prefix_cache), "a hit that was not wanted"

        if earlier := self.sequences.get(request.req_id):
            self.seen["continued sessions"] += 1
            if start:
                self.dropped[sequence.digests[start - 1]].append(earlier.digests[start])
        elif start:
            self.seen["hits"] += 1
            self.seen["hits with an adapter"] += bool(adapter)
            self.seen["hits with a salt"] += bool(salt)
            self.seen["hits on embeddings"] += request.prompt_embeds is not None
            self.seen["hits on images"] += any(
                image.mm_position.offset < start for image in request.mm_features
            )
        self.sequences[request.req_id] = sequence

    def forward(self, step: SchedulerOutput) -> dict[str, list[int]]:
        self.spans, num_known = {}, {}
        for name, count in step.num_scheduled_tokens.items():
            sequence, drafts = self.sequences[name], step.scheduled_spec_decode_tokens.get(name, [])
            num_known[name] = len(sequence.tokens)
            # An async scheduler sends -1 for drafts that only the worker has seen.
            own = sequence.drafts + [-1] * len(drafts)
            sequence.extend([own[i] if token < 0 else token for i, token in enumerate(drafts)])
            start, end = self.spans[name] = sequence.num_computed, sequence.num_computed + count
            assert end <= len(sequence.tokens), "the step goes past the known tokens"
            for layer in self.targets:
                layer.write(sequence, start, sequence.digests[start:end])
        # A layer writes the whole batch before it attends, so a request may read another's slots.
        self.attend(self.targets, shift=0)
        return {name: self.sample(name, num_known[name]) for name in self.spans}

    def sample(self, name: str, num_known: int) -> list[int]:
        """Accepts drafts for as long as they are what the model samples."""
        sequence, (start, end) = self.sequences[name], self.spans[name]
        drafts, sampled = sequence.tokens[num_known:], []
        sequence.truncate(num_known)
        if end < num_known:
            self.seen["chunks"] += 1
            self.seen["chunks cut at an image"] += end in sequence.embeddings and (
                end - 1 not in sequence.embeddings
            )
        else:
            for draft in [*drafts, None]:
                sampled.append(self.next_token(sequence.tokens[-1]))
                sequence.extend(sampled[-1:])
                if sampled[-1] != draft:
                    break
            end = len(sequence.tokens) - 1
            self.seen["accepted drafts"] += len(sampled) - 1
            self.seen["rejected drafts"] += len(drafts) - (len(sampled) - 1)
        sequence.num_computed, self.spans[name] = end, (start, end)
        return sampled

    def next_token(self, token: int) -> int:
        """Mostly the same, so that equal prompts give outputs that agree for a while."""
        return (
            self.rng.randrange(VOCABULARY) if self.rng.random() < 0.1 else (token + 1) % VOCABULARY
        )

    def draft(self, step: SchedulerOutput) -> None:
        """An EAGLE layer's slot depends on the next token too. Its drafts take lookahead slots."""
        for name, (start, end) in self.spans.items():
            sequence = self.sequences[name]
            sequence.drafts = [self.next_token(sequence.tokens[-1])]
            while len(sequence.drafts) < step.num_spec_tokens_to_schedule:
                sequence.drafts.append(self.next_token(sequence.drafts[-1]))
            room = self.config.model_config.max_model_len - end
            lookahead = [JUNK] * min(self.config.num_lookahead_tokens, room)
            for layer in self.drafters:
                layer.write(sequence, start, sequence.digests[start + 1 : end + 1] + lookahead)
        self.attend(self.drafters, shift=1)

    def take_draft_token_ids(self) -> DraftTokenIds:
        names = list(self.spans)
        return DraftTokenIds(names, [self.sequences[name].drafts for name in names])

    def attend(self, layers: list[Layer], shift: int) -> None:
        """Checks that each slot that is read holds the digest of its position plus `shift`."""
        for layer in layers:
            layer.slots[NULL_BLOCK] = JUNK
            for name, (start, end) in self.spans.items():
                sequence, first = self.sequences[name], layer.first_read(start)
                found = layer.read(sequence, first, end)
                expected = layer.encode(sequence.digests[first + shift : end + shift])
                for index in np.flatnonzero((found != expected).any(axis=1)):
                    excused = self.dropped[sequence.digests[first + index]] if shift else []
                    assert (layer.encode(excused) == found[index]).all(axis=1).any(), (
                        f"wrong slot: {name} computes {start}..{end}, and reads {first + index} of "
                        f"{layer.name} through the table {sequence.tables[layer.group]}"
                    )
                self.seen["reads that skip blocks"] += first >= layer.block_size
                if self.plan.needs_kv_cache_zeroing:
                    # Kernels load whole blocks, and another precision's bits may be a NaN.
                    rest = layer.read(sequence, end, end + -end % layer.block_size)
                    assert ((rest == 0) | (rest & 0xFF == layer.tags)).all(), (
                        "a block is not zeroed"
                    )


def embeddings(request: NewRequestData) -> dict[int, int]:
    found = {}
    for image in request.mm_features:
        digest, span = zlib.crc32(image.identifier.encode()), image.mm_position
        found |= {span.offset + patch: hash((digest, patch)) for patch in range(span.length)}
    if request.prompt_embeds is not None:
        is_token = request.prompt_is_token_ids or [False] * len(request.prompt_embeds)
        rows = enumerate(request.prompt_embeds.tolist())
        found |= {position: hash(tuple(row)) for position, row in rows if not is_token[position]}
    return found
