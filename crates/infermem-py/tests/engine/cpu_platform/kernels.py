"""The `torch.ops._C` functions that vLLM's CPU model runner calls, under its names for them.

The runner keeps a row of state for each request. In a step, `rows` gives the row of each request in
the batch, and `starts` gives where each request's tokens start among the batch's.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

__all__ = [
    "combine_sampled_and_draft_tokens_cpu",
    "compute_slot_mapping_cpu",
    "cpu_attention_with_kv_cache",
    "cpu_attn_reshape_and_cache",
    "gather_block_table_cpu",
    "get_prompt_logprobs_token_ids_cpu",
    "get_scheduler_metadata",
    "gumbel_sample_cpu",
    "init_cpu_memory_env",
    "post_update_cpu",
    "prepare_pos_seq_lens_cpu",
    "prepare_prefill_inputs_cpu",
]


def init_cpu_memory_env(_nodes: list[int]) -> None:
    """vLLM binds its memory to a NUMA node here, which only matters for speed."""


def get_scheduler_metadata(*_shapes: object) -> None:
    """vLLM shares attention out among threads here, which only matters for speed."""


def gather_block_table_cpu(tables: Tensor, out: Tensor, rows: Tensor, lens: Tensor, _: int) -> None:
    for index, row in enumerate(rows.tolist()):
        out[index, : lens[row]] = tables[row, : lens[row]]


def compute_slot_mapping_cpu(
    tables: Tensor,
    slots: Tensor,
    rows: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    no_slot: int,
) -> None:
    slots.fill_(no_slot)
    if enabled:
        token_rows, positions = _token_rows(rows, starts), positions[: starts[-1]]
        blocks = tables[token_rows, positions // block_size]
        slots[: len(positions)] = blocks * block_size + positions % block_size


def prepare_pos_seq_lens_cpu(
    rows: Tensor, starts: Tensor, num_computed: Tensor, positions: Tensor, seq_lens: Tensor
) -> None:
    positions[: starts[-1]] = _positions(rows, starts, num_computed)
    seq_lens.zero_()[: len(rows)] = num_computed[rows] + starts.diff()


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    _only_for_drafts: Tensor,
    rows: Tensor,
    starts: Tensor,
    tokens: Tensor,
    _prefill_lens: Tensor,
    num_computed: Tensor,
) -> None:
    """This fills in decoding requests too, whose token the next kernel then writes again."""
    positions = _positions(rows, starts, num_computed)
    input_ids[: len(positions)] = tokens[_token_rows(rows, starts), positions]


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    rows: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    seq_lens: Tensor,
    prefill_lens: Tensor,
    *_drafts: object,
) -> Tensor:
    """Feeds each decoding request its last token, and returns where to take logits."""
    ends, decoding = starts[1:].long() - 1, seq_lens > prefill_lens[rows]
    input_ids[ends[decoding]] = last_sampled[rows[decoding], 0].to(input_ids.dtype)
    return ends


def gumbel_sample_cpu(logits: Tensor, rows: Tensor, temperatures: Tensor, *_: object) -> Tensor:
    assert not temperatures[rows].any(), "this platform only decodes greedily"
    return logits.argmax(dim=-1)


def post_update_cpu(
    rows: Tensor,
    num_computed: Tensor,
    last_sampled: Tensor,
    _only_for_penalties: Tensor | None,
    sampled: Tensor,
    num_sampled: Tensor,
    _num_rejected: Tensor,
    starts: Tensor,
    tokens: Tensor,
    lens: Tensor,
) -> None:
    num_computed[rows] += starts.diff()
    # A request in the middle of its prompt samples nothing.
    rows, sampled = rows[num_sampled > 0], sampled[num_sampled > 0, 0]
    last_sampled[rows, 0] = sampled
    tokens[rows, lens[rows]] = sampled.to(tokens.dtype)
    lens[rows] += 1


def get_prompt_logprobs_token_ids_cpu(
    _num_tokens: int, starts: Tensor, rows: Tensor, num_computed: Tensor, tokens: Tensor
) -> Tensor:
    """The token that follows each of the batch's."""
    return tokens[_token_rows(rows, starts), _positions(rows, starts, num_computed) + 1].long()


def cpu_attn_reshape_and_cache(
    keys: Tensor, values: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *_: object
) -> None:
    """A cache's shape is (block, head, offset in the block, element)."""
    block_size, has_slot = key_cache.shape[2], slots >= 0
    blocks, offsets = slots[has_slot] // block_size, slots[has_slot] % block_size
    key_cache[blocks, :, offsets] = keys[has_slot]
    value_cache[blocks, :, offsets] = values[has_slot]


def cpu_attention_with_kv_cache(
    queries: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    out: Tensor,
    starts: Tensor,
    seq_lens: Tensor,
    scale: float,
    causal: bool,
    alibi: Tensor | None,
    window: int,
    tables: Tensor,
    softcap: float,
    _metadata: None,
    sinks: Tensor | None,
    *_: object,
) -> None:
    assert causal and alibi is None and not softcap and sinks is None, "not plain attention"
    block_size = key_cache.shape[2]
    for span, seq_len, table in zip(_spans(starts), seq_lens.tolist(), tables, strict=True):
        reach, first = window if window > 0 else seq_len, seq_len - (span.stop - span.start)
        seen = torch.arange(max(0, first + 1 - reach), seq_len)
        distance = torch.arange(first, seq_len)[:, None] - seen
        blocks, offsets = table[seen // block_size], seen % block_size
        inputs = queries[span], key_cache[blocks, :, offsets], value_cache[blocks, :, offsets]
        out[span] = scaled_dot_product_attention(
            *(tensor.transpose(0, 1)[None] for tensor in inputs),
            attn_mask=(distance >= 0) & (distance < reach),
            scale=scale,
            enable_gqa=True,
        )[0].transpose(0, 1)


def _spans(starts: Tensor) -> Iterator[slice]:
    return map(slice, starts[:-1].tolist(), starts[1:].tolist())


def _token_rows(rows: Tensor, starts: Tensor) -> Tensor:
    """The row of each token's request."""
    return rows.repeat_interleave(starts.diff())


def _positions(rows: Tensor, starts: Tensor, num_computed: Tensor) -> Tensor:
    """The position of each token in its request."""
    shifts = (num_computed[rows] - starts[:-1]).repeat_interleave(starts.diff())
    return torch.arange(len(shifts)) + shifts
