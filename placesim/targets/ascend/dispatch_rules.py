"""The keys of an Ascend profile's `[rules]` that say where and how an op is launched."""

from collections.abc import Iterable

from pydantic import Field, NonNegativeInt, field_validator

from placesim.errors import unknown_name
from placesim.hardware.schema import Count, FusionMode, Milliseconds, Rate
from placesim.ir.dtypes import DTYPES
from placesim.ir.operators import checked_names
from placesim.passes import canonical
from placesim.strict_models import Record


def check_dtypes(names: Iterable[str]) -> None:
    """Raise for the first name, in alphabetical order, that is no dtype."""
    if strangers := set(names) - DTYPES.keys():
        raise unknown_name("dtype", min(strangers), DTYPES)


class AiCpuKernels(Record):
    """These figures describe how CANN's kernels use the AI CPU."""

    threads: Count
    thread_start_ms: Milliseconds
    function_instructions: Count
    comparison_ns: Rate
    strided_element_ns: Rate
    sharded_from: dict[str, NonNegativeInt]
    """A kernel of each operator or kind is shared among threads from this many elements on."""

    @field_validator("sharded_from")
    @classmethod
    def _check_names(cls, table: dict[str, int]) -> dict[str, int]:
        checked_names(list(table))
        return table


class DispatchRules(Record):
    """These say which unit takes each op and type, and what eager mode does."""

    eager_launch_ms: Milliseconds
    eager_name: str = "eager PyTorch"
    eager_fusions: dict[str, FusionMode] = Field(default_factory=dict)
    fused_layers: bool
    layer_patterns: list[str]
    """With `fused_layers`, eager mode fuses these whatever `eager_fusions` says."""
    layers_pack_weights: bool
    serves_llm: bool
    """The graph is of vllm-ascend's own kernels, as `llm` builds it."""
    refusing_ops: dict[str, list[str]]
    """For each dtype, these are PyTorch's ops whose aclnn call refuses it."""
    least_view_run: NonNegativeInt
    takes_any_view: bool
    takes_row_masks: bool
    mask_element_cycles: Rate
    lacking_dtypes: list[str]
    dtypes: dict[str, list[str]]
    casts: dict[str, dict[str, str]]
    widened_ops: list[str]
    no_aicpu_ops: list[str]
    host_ops: list[str]
    aicpu: AiCpuKernels

    _check_ops = field_validator("widened_ops", "no_aicpu_ops", "host_ops")(checked_names)

    @field_validator("refusing_ops")
    @classmethod
    def _check_dtypes(cls, table: dict[str, list[str]]) -> dict[str, list[str]]:
        check_dtypes(table)
        return table

    @field_validator("layer_patterns")
    @classmethod
    def _check_patterns(cls, names: list[str]) -> list[str]:
        known = sorted({each.name for each in canonical.REWRITES})
        if strangers := set(names).difference(known):
            raise unknown_name("pattern", min(strangers), known)
        return names

    @field_validator("dtypes", "casts")
    @classmethod
    def _check_names(cls, table: dict[str, list[str] | dict[str, str]]) -> object:
        checked_names(list(table))
        for entry in table.values():
            check_dtypes((*entry, *(entry.values() if isinstance(entry, dict) else ())))
        return table
