"""Clients that send, continue and abort requests at random, and the checks on the whole engine."""

import itertools
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from vllm.lora.request import LoRARequest
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request, RequestStatus

from .engine import OURS, is_busy, step
from .mirror import Mirror
from .model import ADAPTER_FILE, NULL_BLOCK, VOCABULARY
from .prompts import Prompt, Prompts

MAX_OUTPUT = 60
# A stall is this many steps with no output, which take this long: tiers work in real time.
STALL_STEPS = 2000
STALL_SECONDS = 3


@dataclass
class Client:
    prompt: Prompt
    # How many more inputs a streaming session sends.
    turns: int | None = None
    output: list[int] = field(default_factory=list)


class Traffic:
    def __init__(self, core: EngineCore, prompts: Prompts, folder: Path) -> None:
        self.core, self.scheduler = core, core.scheduler
        self.model, self.mirror = core.model_executor.workers[0], None
        if core.vllm_config.kv_events_config:
            self.mirror = Mirror(core.vllm_config, self.model.targets + self.model.drafters)
            self.scheduler.kv_event_publisher = self.mirror
        self.prompts, self.rng = prompts, prompts.rng
        self.is_ours = core.vllm_config.scheduler_config.scheduler_cls == OURS
        self.clients = {}
        self.numbers = itertools.count()
        self.seen = Counter()
        self.quiet_steps, self.last_output = 0, time.monotonic()
        # Eviction goes by the time, which must come from the seed for a failure to repeat.
        self.now = 0.0
        self.scheduler.kv_cache_manager.clock = lambda: self.now
        self.folder = folder
        for name in ("sql", "chat"):
            self.load_adapter(name)

    def run(self, num_requests: int) -> Counter[str]:
        """Returns how often each thing happened."""
        rng = self.rng
        while self.seen["requests"] < num_requests:
            crowd = rng.choice([1, 3, 8, 16])
            for _ in range(rng.randint(10, 50)):
                if len(self.clients) < crowd and rng.random() < 0.6:
                    self.send()
                if self.clients and rng.random() < 0.05:
                    self.abort()
                if rng.random() < 0.01:
                    self.load_adapter(rng.choice(list(self.prompts.adapters)))
                if rng.random() < 0.01:
                    self.reset(running=rng.random() < 0.4)
                self.step()
            if rng.random() < 0.3:
                self.drain()
                if rng.random() < 0.15:
                    self.reset(running=False)
        self.drain()
        self.check_no_block_is_lost()
        return self.seen + self.model.seen + (self.mirror.seen if self.mirror else Counter())

    def resend(self, prompts: list[Prompt]) -> None:
        """Sends what an earlier engine served, so that all that is loaded was stored by it."""
        for prompt in prompts:
            self.submit(self.name(), Client(prompt), prompt)
        self.drain()
        self.seen["tokens loaded after a restart"] += self.seen["tokens loaded"]

    def load_adapter(self, name: str) -> None:
        """Gives `name` other weights, in one of the ways that vLLM's server allows."""
        weights, old = self.rng.randrange(1, 1 << 30), self.prompts.adapters.get(name)
        number, path = weights, self.folder / f"adapter-{weights}"
        # vLLM's own manager knows an adapter by its path, and would hit the old weights' blocks.
        if old and self.is_ours and self.rng.random() < 0.7:
            path = Path(old.lora_path)
            if all(request.lora_request != old for request in self.scheduler.requests.values()):
                number = old.lora_int_id
        if old:
            where = "in place" if number == old.lora_int_id else "under a new number"
            self.seen[f"adapters reloaded {where}"] += 1
        path.mkdir(exist_ok=True)
        (path / ADAPTER_FILE).write_text(str(weights))
        self.prompts.adapters[name] = LoRARequest(name, number, str(path))
        self.core.add_lora(LoRARequest(name, number, str(path), load_inplace=True))

    def send(self) -> None:
        rng, prompt, params = self.rng, self.prompts.next(), {}
        # Paused sessions cannot be preempted, so two of them could wait for each other's blocks.
        can_stream = not prompt.has_embeddings and all(
            client.turns is None for client in self.clients.values()
        )
        if can_stream and rng.random() < 0.15:
            return self.submit(self.name(), Client(prompt, turns=rng.randint(1, 3)), prompt)
        if rng.random() < 0.08:
            start = rng.choice([None, rng.randrange(len(prompt.tokens))])
            params = {"prompt_logprobs": 0, "prompt_logprob_start": start}
        elif rng.random() < 0.03:
            params = {"skip_reading_prefix_cache": True}
        copies = rng.choice([1, 1, 1, 1, 2, 3])
        self.seen["equal prompts at once"] += copies > 1
        for _ in range(copies):
            self.submit(self.name(), Client(prompt), prompt, **params)
        self.prompts.past.append(prompt)

    def name(self) -> str:
        self.seen["requests"] += 1
        return f"request-{self.seen['requests']}"

    def submit(self, name: str, client: Client, prompt: Prompt, **params: object) -> None:
        rng = self.rng
        self.clients[name] = client
        request = prompt.request(
            name,
            arrival=next(self.numbers),
            priority=rng.randrange(4),
            resumable=client.turns is not None,
            max_tokens=rng.randint(1, rng.choice([6, 20, MAX_OUTPUT])),
            # A stop is a surprise to the scheduler, which may have the next step in flight.
            stop_token_ids=[rng.randrange(VOCABULARY)],
            **params,
        )
        self.core.add_request(*self.core.preprocess_add_request(request))

    def abort(self) -> None:
        rng = self.rng
        # Few requests are loading or preempted at any time, so they are picked on purpose.
        loading = [name for name in self.clients if self.is_loading(name)]
        preempted = [name for name in self.clients if self.states()[name] == "PREEMPTED"]
        name = rng.choice(loading or preempted or list(self.clients))
        state = "loading" if loading else self.scheduler.requests[name].status.name.lower()
        self.seen[f"aborts when {state}"] += 1
        del self.clients[name]
        if rng.random() < 0.5 or not is_busy(self.core):
            self.core.abort_requests([name])
        else:
            # The engine reads this between running a step and taking in its output.
            self.core.aborts_queue.put([name])
            self.step()
            self.core.abort_requests([name])

    def is_loading(self, name: str) -> bool:
        load = getattr(self.scheduler.kv_cache_manager, "_loads", {}).get(name)
        return load is not None and load.has_started and load.hit is None

    def reset(self, running: bool) -> None:
        """Changes the weights if the reset works, after which nothing older may be hit."""
        had_running, idle = (
            bool(self.scheduler.running),
            not self.clients and not is_busy(self.core),
        )
        # Our tiers must miss after any reset. vLLM's do only if they are told to.
        reset_connector = not self.is_ours or self.rng.random() < 0.3
        try:
            done = self.core.reset_prefix_cache(running, reset_connector)
        except RuntimeError as error:
            # vLLM preempts neither sessions nor loads, and may keep the blocks of a step in flight.
            holders = self.scheduler.kv_holding_waiting or self.scheduler.connector
            assert holders and "Failed to reset" in str(error)
            done = False
        assert done or not idle, "an idle engine refused a reset"
        if done:
            self.core.collective_rpc("update_weights")
            self.seen["resets with running requests" if had_running else "resets"] += 1
        else:
            self.seen["refused resets"] += 1

    def step(self) -> None:
        self.continue_session()
        self.now += 0.1
        running = list(self.scheduler.running)
        outputs = step(self.core) if is_busy(self.core) else []
        preempted = sum(request.status == RequestStatus.PREEMPTED for request in running)
        self.seen[f"preemptions under {self.scheduler.policy.value}"] += preempted
        for output in outputs:
            self.receive(output)
        self.quiet_steps += 1
        if outputs:
            self.quiet_steps, self.last_output = 0, time.monotonic()
        elif self.quiet_steps > STALL_STEPS:
            assert time.monotonic() - self.last_output < STALL_SECONDS, f"stalled: {self.states()}"
        if self.scheduler.connector and not self.scheduler.running:
            time.sleep(1e-4)  # Lets the tiers' threads run.
        if self.mirror and self.rng.random() < 0.1:
            self.check_mirror()

    def states(self) -> dict[str, str]:
        return {name: request.status.name for name, request in self.scheduler.requests.items()}

    def receive(self, output: EngineCoreOutput) -> None:
        assert output.finish_reason != FinishReason.ERROR, f"{output.request_id} failed"
        if output.prefill_stats:
            self.seen["tokens loaded"] += output.prefill_stats.num_external_cached_tokens
        if client := self.clients.get(output.request_id):
            client.output += output.new_token_ids
            if output.finish_reason is not None:
                self.prompts.past.append(client.prompt.followed_by(client.output))
                if client.turns is None:
                    del self.clients[output.request_id]

    def continue_session(self) -> None:
        for name, client in list(self.clients.items()):
            request = self.scheduler.requests[name]
            paused = request.status == RequestStatus.WAITING_FOR_STREAMING_REQ
            # An input that comes early waits in the request's queue.
            if client.turns is None or self.rng.random() > (0.4 if paused else 0.04):
                continue
            self.seen["early inputs of a session"] += not paused
            more = replace(client.prompt, items=self.prompts.items(12))
            length = request.num_tokens + len(more.tokens)
            if client.turns and length < self.scheduler.max_model_len:
                # The last sampled token is dropped.
                items = client.prompt.followed_by(client.output[:-1]).items + more.items
                self.submit(name, Client(replace(more, items=items), client.turns - 1), more)
            else:
                self.submit(name, Client(more), more)  # A last input that is not resumable ends it.
                del self.clients[name]

    def drain(self) -> None:
        while self.clients or is_busy(self.core):
            self.step()

    def probe(self, prompt: Prompt, name: str = "probe") -> Request:
        return self.core.preprocess_add_request(prompt.request(name))[0]

    def check_mirror(self) -> None:
        manager = self.scheduler.kv_cache_manager
        # The scheduler publishes only at the end of a step, and the next may be scheduled by now.
        self.mirror.apply(manager.take_events())
        for prompt in self.rng.choices(self.prompts.past[-20:] or [self.prompts.next()], k=4):
            if not prompt.has_embeddings:
                request = self.probe(prompt)
                self.mirror.check(request, manager.get_num_cached_tokens(request))

    def check_no_block_is_lost(self) -> None:
        """Every block but the null block can be taken, and none twice."""
        manager, plan = self.scheduler.kv_cache_manager, self.scheduler.kv_cache_config
        assert not self.scheduler.requests and manager.usage == 0, "blocks leaked"
        assert self.core.reset_prefix_cache(), "an idle engine refused a reset"
        blocks = []
        for number in range(plan.num_blocks):
            request = self.probe(Prompt(()).followed_by([1]), f"probe-{number}")
            cached, *_ = manager.get_computed_blocks(request)
            if manager.allocate_slots(request, 1, 0, cached, has_scheduled_reqs=False) is None:
                break
            blocks += itertools.chain(*manager.get_blocks(request.request_id).get_block_ids())
        usable = set(range(plan.num_blocks)) - {NULL_BLOCK}
        assert len(set(blocks)) == len(blocks) and set(blocks) <= usable
        assert len(usable) - len(blocks) < len(plan.kv_cache_groups), "blocks leaked"
