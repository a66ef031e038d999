"""The `[rules]` section of a roofline profile."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from placesim.ir.operators import checked_names
from placesim.strict_models import Record


class Rules(Record):
    """What the runtime does to a graph."""

    converted_float: Literal["fp16", "bf16", "fp32"] | None = None
    fuses: bool = True
    channel_block: Annotated[int, Field(ge=1, le=4096)] = 1
    """Convs and pools work on channels in blocks of this many, in a layout of their own."""
    unsupported_ops: list[str] = Field(default_factory=list)

    _are_known = field_validator("unsupported_ops")(checked_names)
