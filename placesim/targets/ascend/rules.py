"""The `[rules]` section of an Ascend profile, and the chip that it describes."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from placesim.errors import PlacesimError, unknown_name
from placesim.hardware import Profile
from placesim.hardware.loader import load_profile, profile_names
from placesim.hardware.schema import Count, Milliseconds, Rate
from placesim.ir.dtypes import DTYPES
from placesim.ir.kinds import KINDS
from placesim.ir.operators import checked_names
from placesim.lowering.cost_classes import kind_of
from placesim.strict_models import Record
from placesim.targets.ascend.dispatch_rules import DispatchRules
from placesim.targets.ascend.hccl_rules import HcclRules

CUBE, VECTOR, AICPU, HOST = DEVICES = ("cube", "vector", "aicpu", "host")
L1, L0A, L0B, L0C, UB = BUFFERS = ("l1", "l0a", "l0b", "l0c", "ub")

Cores = Annotated[int, Field(ge=1, le=4096)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Multiple = Annotated[float, Field(ge=0, le=1e6)]
Amount = Annotated[int, Field(ge=0, le=4096)]
Rows = Annotated[int, Field(ge=16, le=2**16, multiple_of=16)]


class Paths(Record):
    """These are the bytes that a core moves in a cycle. GM is HBM, reached through the L2 cache."""

    l2: Rate
    """All the cores together move this for each cube core."""
    gm_to_l1: Rate
    l1_to_l0a: Rate
    l1_to_l0b: Rate
    l0c_to_gm: Rate
    gm_to_ub: Rate
    ub_to_gm: Rate
    vector: Rate
    random_masks: Rate
    random_numbers: Rate
    """The DSA, of which a chip has one, writes these."""


class Cycles(Record):
    """These are the cycles that single events take."""

    transfer: Rate
    burst: Rate
    block: Rate
    row: Rate
    row_copy: Rate
    scalar: Rate
    core_start: Rate
    recurrent_step: Rate


class Pcie(Record):
    """This is the cost of a copy to or from the host."""

    latency_ms: Milliseconds
    gb_per_s: Rate


class L2Eviction(Record):
    """A tensor leaves the cache while the traffic since its last use is between these fractions."""

    start: Multiple
    end: Multiple

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.end <= self.start:
            raise PlacesimError("end must be greater than start")
        return self


class CubeKernels(Record):
    """These figures describe how CANN's own matmuls and convs are tiled and loaded."""

    base_sizes: Annotated[list[Rows], Field(min_length=1, max_length=64)]
    advised_base_m: Rows
    line_bytes: Count
    aliasing_bytes: Count
    aliasing_penalty: Multiple
    least_split_k_steps: Count
    quantised_rows: Count
    result_passes: Amount
    loads_nd: bool


class VectorKernels(Record):
    """These figures describe how CANN's own vector kernels use the cores and UB."""

    least_bytes_per_core: Count
    streamed_fraction: Fraction
    cycles_per_vector: dict[str, Multiple]
    computed_in_fp32: list[str]
    compiled_in_fp16: list[str]
    """All three go by an operator, a cost class or a kind."""
    ragged_row_penalty: Multiple
    scratch_values: dict[str, Amount]

    @field_validator("cycles_per_vector", "computed_in_fp32", "compiled_in_fp16")
    @classmethod
    def _check_ops(cls, names: Collection[str]) -> Collection[str]:
        checked_names([kind_of(each) for each in names])
        return names

    @field_validator("scratch_values")
    @classmethod
    def _check_kinds(cls, values: dict[str, int]) -> dict[str, int]:
        if strangers := values.keys() - KINDS.keys():
            raise unknown_name("op kind", min(strangers), KINDS)
        return values


class AttentionKernels(Record):
    """These figures describe how CANN's flash attention works through its scores."""

    block_queries: Rows
    score_bytes: Amount
    block_transfers: Amount


class Rules(DispatchRules, HcclRules):
    """This describes the hardware and how CANN drives it. docs/ascend.md explains each key."""

    socs: list[str]
    cube_cores: Cores
    vector_cores: Cores
    clock_ghz: Annotated[float, Field(ge=0.01, le=100)]
    l2_bytes: Count
    cube_depth: dict[str, Annotated[int, Field(ge=1, le=4096)]]
    least_c0: Annotated[int, Field(ge=1, le=64)]
    bytes_per_cycle: Paths
    cycles: Cycles
    l2_eviction: L2Eviction
    cube_kernels: CubeKernels
    vector_kernels: VectorKernels
    attention_kernels: AttentionKernels
    pcie: Pcie
    mode: Literal["graph", "eager"]
    graph_gap_ms: Milliseconds
    quantised_weights: list[Literal["int8", "int4"]] = Field(default_factory=list)
    loop_call_ms: Milliseconds
    unhidden_fraction: Fraction
    converted_float: Literal["auto", "none", "fp16", "bf16", "fp32"]
    small_channel: Literal["always", "never"]
    slices_batch: bool
    hf32_convs: bool
    hf32_matmuls: bool
    conv_format: Literal["NC1HWC0", "ND"]
    matmul_format: Literal["FRACTAL_NZ", "ND"]
    weight_format: Literal["FRACTAL_NZ", "ND"]

    @property
    def has_small_channel(self) -> bool:
        """Whether a first conv takes its image with channels in fours."""
        return self.mode == "graph" and self.small_channel == "always"

    @field_validator("cube_depth")
    @classmethod
    def _check_depths(cls, depths: dict[str, int]) -> dict[str, int]:
        if strangers := depths.keys() - {"hf32", *DTYPES}:
            raise unknown_name("dtype", min(strangers), DTYPES)
        if "fp16" not in depths:
            raise PlacesimError("it needs an entry for fp16")
        return depths


@dataclass(frozen=True, slots=True)
class Chip:
    """A chip holds all that a kernel's tiling and time depend on."""

    name: str
    rules: Rules
    buffer_bytes: dict[str, int]
    """This has the size of each buffer of one core."""
    hbm_gb_per_s: float
    memories: tuple[str, str]
    """These are the profile's names for the device's main memory and for the host's."""
    tuned_for: Rules
    """Default blocks are chosen for these rates: the built-in chip's, where there is one."""


def build_chip(profile: Profile, rules: Rules) -> Chip:
    """Return the chip of a profile, or raise if its devices and memories are not an Ascend's."""
    if profile.devices.keys() != set(DEVICES) or profile.estimator or profile.links:
        raise PlacesimError(
            f"devices: an Ascend profile has {', '.join(DEVICES)}, and no links or estimator"
        )
    if missing := set(BUFFERS) - profile.memories.keys():
        raise PlacesimError(f"memories.{min(missing)}: this key is required")
    return Chip(
        profile.name,
        rules,
        {name: profile.memories[name].capacity_bytes for name in BUFFERS},
        profile.devices[CUBE].bandwidth_gb_per_s,
        (profile.devices[CUBE].memory, profile.devices[HOST].memory),
        _load_built_in_rules(profile.chip) or rules,
    )


@cache
def _load_built_in_rules(chip: str | None) -> Rules | None:
    profile = load_profile(chip) if chip and chip in profile_names() else None
    return Rules.model_validate(profile.rules) if profile and profile.family == "ascend" else None
