"""The `[rules]` section of an Ascend profile, and the chip that it describes."""

from dataclasses import dataclass
from functools import cache
from typing import Annotated, Literal

from pydantic import Field, field_validator

from placesim.errors import PlacesimError, unknown_name
from placesim.hardware import Profile
from placesim.hardware.loader import load_profile, profile_names
from placesim.hardware.schema import Count, Milliseconds, Rate
from placesim.ir.dtypes import DTYPES
from placesim.ir.operators import checked_names
from placesim.strict_models import Record

CUBE, VECTOR, AICPU, HOST = DEVICES = ("cube", "vector", "aicpu", "host")
L1, L0A, L0B, L0C, UB = BUFFERS = ("l1", "l0a", "l0b", "l0c", "ub")

Cores = Annotated[int, Field(ge=1, le=4096)]


class Paths(Record):
    """Bytes that one core moves in a cycle. GM is the global memory: HBM, through the L2 cache."""

    l2: Rate
    """All the cores together move this for each cube core."""
    gm_to_l1: Rate
    l1_to_l0a: Rate
    l1_to_l0b: Rate
    l0c_to_gm: Rate
    gm_to_ub: Rate
    ub_to_gm: Rate
    vector: Rate


class Cycles(Record):
    """What single events take."""

    transfer: Rate
    burst: Rate
    block: Rate
    row: Rate
    scalar: Rate
    core_start: Rate


class Pcie(Record):
    """Copies to and from the host."""

    latency_ms: Milliseconds
    gb_per_s: Rate


class Rules(Record):
    """The hardware, and how CANN is set to drive it. docs/ascend.md describes each key."""

    socs: list[str]
    cube_cores: Cores
    vector_cores: Cores
    clock_ghz: Annotated[float, Field(ge=0.01, le=100)]
    l2_bytes: Count
    cube_depth: dict[str, Annotated[int, Field(ge=1, le=4096)]]
    lacking_dtypes: list[str]
    least_c0: Annotated[int, Field(ge=1, le=64)]
    bytes_per_cycle: Paths
    cycles: Cycles
    pcie: Pcie
    mode: Literal["graph", "eager"]
    graph_gap_ms: Milliseconds
    eager_launch_ms: Milliseconds
    converted_float: Literal["none", "fp16", "bf16", "fp32"]
    hf32_convs: bool
    hf32_matmuls: bool
    conv_format: Literal["NC1HWC0", "ND"]
    matmul_format: Literal["FRACTAL_NZ", "ND"]
    weight_format: Literal["FRACTAL_NZ", "ND"]
    dtypes: dict[str, list[str]]
    casts: dict[str, dict[str, str]]
    widened_ops: list[str]
    no_aicpu_ops: list[str]
    host_ops: list[str]

    _are_known = field_validator("widened_ops", "no_aicpu_ops", "host_ops")(checked_names)

    @field_validator("dtypes", "casts")
    @classmethod
    def _has_known_names(cls, table: dict[str, list[str] | dict[str, str]]) -> object:
        checked_names(list(table))
        for entry in table.values():
            names = {*entry, *(entry.values() if isinstance(entry, dict) else ())}
            if strangers := names - DTYPES.keys():
                raise unknown_name("dtype", min(strangers), DTYPES)
        return table

    @field_validator("cube_depth")
    @classmethod
    def _has_fp16(cls, depths: dict[str, int]) -> dict[str, int]:
        if strangers := depths.keys() - {"hf32", *DTYPES}:
            raise unknown_name("dtype", min(strangers), DTYPES)
        if "fp16" not in depths:
            raise PlacesimError("it needs an entry for fp16")
        return depths


@dataclass(frozen=True, slots=True)
class Chip:
    """All that a kernel's tiling and time depend on."""

    name: str
    rules: Rules
    buffers: dict[str, int]
    """The bytes of each, in one core."""
    hbm_gb_per_s: float
    levels: tuple[str, str]
    """What results call the device's main memory, and the host's."""
    tuned: Rules
    """Those whose rates the usual blocks are chosen for: the built-in chip's, where it has one."""


def chip_of(profile: Profile, rules: Rules) -> Chip:
    """The chip of a profile, whose devices and memories must be an Ascend's."""
    if profile.devices.keys() != set(DEVICES) or profile.estimator or profile.links:
        raise PlacesimError(
            f"devices: an Ascend profile has {', '.join(DEVICES)}, and no links or estimator"
        )
    if missing := set(BUFFERS) - profile.memories.keys():
        raise PlacesimError(f"memories.{min(missing)}: this key is required")
    buffers = {name: profile.memories[name].capacity_bytes for name in BUFFERS}
    own, host = (profile.memories[profile.devices[name].memory].level for name in (CUBE, HOST))
    hbm_gb_per_s, tuned = profile.devices[CUBE].bandwidth_gb_per_s, _shipped(profile.chip) or rules
    return Chip(profile.name, rules, buffers, hbm_gb_per_s, (own, host), tuned)


@cache
def _shipped(chip: str | None) -> Rules | None:
    profile = load_profile(chip) if chip and chip in profile_names() else None
    return Rules.model_validate(profile.rules) if profile and profile.family == "ascend" else None
