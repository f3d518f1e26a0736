"""Ways to break a running engine, each of which the traffic must notice."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from unittest.mock import patch

from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from .scenario import Plant, Scenario

FULL = Scenario("full", is_async=True)


def wrap(owner: object, name: str, wrapper: Callable[..., object]) -> None:
    """Has `wrapper` called in place of a method, with that method as its first argument."""
    setattr(owner, name, partial(wrapper, getattr(owner, name)))


def overlook(attribute: str, disguise: Callable[[Request], object]) -> Plant:
    """The manager sees another value of a request's `attribute` than the workers do."""

    def blind(
        method: Callable[..., object], request: Request, *args: object, **kw: object
    ) -> object:
        with patch.object(request, attribute, disguise(request)):
            return method(request, *args, **kw)

    def plant(core: EngineCore) -> None:
        for name in ("get_computed_blocks", "allocate_slots", "cache_blocks"):
            wrap(core.scheduler.kv_cache_manager, name, blind)

    return plant


def one_image(request: Request) -> object:
    return [replace(image, identifier="cat") for image in request.mm_features]


def no_embeddings(request: Request) -> object:
    return None if request.prompt_embeds is None else request.prompt_embeds * 0


def stub(name: str, result: object) -> Plant:
    """A method of the manager does nothing but return `result`."""
    return lambda core: setattr(core.scheduler.kv_cache_manager, name, lambda *_, **__: result)


def drop_events(kind: type) -> Plant:
    def keep_others(take: Callable[[], list[object]]) -> object:
        return [event for event in take() if not isinstance(event, kind)]

    return lambda core: wrap(core.scheduler.kv_cache_manager, "take_events", keep_others)


def leak(core: EngineCore) -> None:
    """One request is never freed."""

    def free(real: Callable[[Request], None], request: Request) -> None:
        if request.request_id != "request-100":
            real(request)

    wrap(core.scheduler.kv_cache_manager, "free", free)


def widen_windows(core: EngineCore) -> None:
    """Attention reads one token more than the manager keeps."""
    for layer in core.model_executor.workers[0].targets:
        wrap(layer, "first_read", lambda real, position: max(0, real(position) - 1))


def skip_lookahead(core: EngineCore) -> None:
    core.scheduler.num_lookahead_tokens = 0


def lose_loads(core: EngineCore) -> None:
    """The connector moves the bytes of other tensors than the model's."""
    model = core.model_executor.workers[0]
    for layer in model.targets:
        layer.slots = layer.slots.copy()


# Each fault, the scenario that it is planted in, and what the check must say.
FAULTS: dict[str, tuple[Plant, Scenario, str]] = {
    "salt": (overlook("cache_salt", lambda _: None), FULL, "wrong slot"),
    "adapter": (overlook("lora_request", lambda _: None), FULL, "wrong slot"),
    "image": (overlook("mm_features", one_image), FULL, "wrong slot"),
    "embeddings": (overlook("prompt_embeds", no_embeddings), FULL, "wrong slot"),
    "logprobs": (overlook("prefix_cache_hit_limit", lambda _: None), FULL, "a hit"),
    "reset": (stub("reset_prefix_cache", True), FULL, "wrong slot"),
    "stall": (stub("allocate_slots", None), FULL, "stalled"),
    "leak": (leak, FULL, "leaked|refused"),
    "stored": (drop_events(BlockStored), FULL, "the mirror"),
    "removed": (drop_events(BlockRemoved), FULL, "the mirror"),
    "zeroing": (stub("take_new_block_ids", []), Scenario("mixed", True), "not zeroed"),
    "window": (widen_windows, Scenario("window", True), "wrong slot"),
    "lookahead": (skip_lookahead, Scenario("full", True, "eagle"), "no slot"),
    "load": (lose_loads, Scenario("full", True, tiers="host"), "wrong slot"),
}
