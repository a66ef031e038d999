"""The `[rules]` section of a roofline profile."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from placesim.errors import unknown_name
from placesim.graph.kinds import KINDS
from placesim.graph.operators import KIND_OF
from placesim.validation import Record


class Rules(Record):
    """What the runtime does to a graph."""

    converted_float: Literal["fp16", "bf16", "fp32"] | None = None
    fuses: bool = True
    channel_block: Annotated[int, Field(ge=1, le=4096)] = 1
    """Convs and pools work on channels in blocks of this many, in a layout of their own."""
    unsupported_ops: list[str] = Field(default_factory=list)

    @field_validator("unsupported_ops")
    @classmethod
    def _are_known(cls, names: list[str]) -> list[str]:
        if strangers := set(names) - KIND_OF.keys() - KINDS.keys():
            raise unknown_name("operator or kind", min(strangers), [*KIND_OF, *KINDS])
        return names
