"""The plug-in's settings, as vLLM's configuration holds them."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from vllm.config import VllmConfig

from ..errors import ConfigError

CONNECTOR = "InfermemConnector"

# vLLM gives a float for `--kv-offloading-size`.
_Size = Annotated[float, msgspec.Meta(ge=0, lt=2.0**63)]


@dataclasses.dataclass(frozen=True)
class Options:
    """`--additional-config '{"infermem": {...}}'`."""

    policy: Literal["adaptive", "lru"] = "adaptive"
    trace: str | None = None
    dynamo_keys: bool = False


@dataclasses.dataclass(frozen=True)
class TierOptions:
    """The connector's `kv_connector_extra_config`. Sizes are for all of an engine's ranks together."""

    cpu_bytes_to_use: _Size = 0
    disk_dir: str | None = None
    disk_bytes: _Size | None = None
    redis_url: str | None = dataclasses.field(default=None, repr=False)
    fingerprint: str | None = None
    # A lookup's answer comes back with a later step, so this must cover three of the longest steps.
    timeout_s: float = 5

    @property
    def has_stores(self) -> bool:
        return self.disk_dir is not None or self.redis_url is not None


def options(config: VllmConfig) -> Options:
    extra = config.additional_config
    return _parse(Options, extra.get("infermem", {}) if isinstance(extra, dict) else {})


def tier_options(config: VllmConfig) -> TierOptions:
    return _parse(TierOptions, config.kv_transfer_config.kv_connector_extra_config)


def connector_name(config: VllmConfig) -> str | None:
    transfer = config.kv_transfer_config
    return None if transfer is None else str(transfer.kv_connector)


def unknown_names(kind: type[Any], values: Mapping[str, object]) -> list[str]:
    return sorted(values.keys() - {field.name for field in dataclasses.fields(kind)})


_Parsed = TypeVar("_Parsed", Options, TierOptions)


def _parse(kind: type[_Parsed], values: object) -> _Parsed:
    if isinstance(values, Mapping) and (unknown := unknown_names(kind, values)):
        known = ", ".join(field.name for field in dataclasses.fields(kind))
        raise ConfigError(f"infermem has no setting {unknown[0]!r} here; there are {known}")
    try:
        # Not strict, since vLLM's dotted flags give some numbers as text.
        parsed: _Parsed = msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"a setting of infermem is wrong: {error}") from None
    return parsed
