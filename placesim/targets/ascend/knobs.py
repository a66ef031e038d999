"""The words of a pin on Ascend, such as 'base:128x256x64 split:4x6' or 'ND tile:4096 buffers:1'."""

from collections.abc import Mapping
from typing import ClassVar

from placesim.frontends.cann.layouts import FRACTAL_ROWS, NC1HWC0, ND, NZ, format_name
from placesim.ir import Choice, Layout
from placesim.lowering.knobs import KernelConfig, Knob, Knobs, check_name
from placesim.targets.ascend.cube import Blocks
from placesim.targets.ascend.rules import CUBE, VECTOR
from placesim.targets.ascend.vector import Tiles

_SIZE, _FLAG = Knob(2**16), Knob(1, is_flag=True)
# A tiling says the same without these values.
_IMPLIED = {"split_m": 0, "split_n": 0, "split_k": 1, "bypass_l2": 0, "scalar": 0}


class CannKnobs(Knobs[str]):
    """A pin sets the format that a kernel works in, and the fields of its tiling."""

    devices = (CUBE, VECTOR)
    layout_words = (ND, NZ, NC1HWC0)
    shorthands: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "base": ("base_m", "base_n", "base_k"),
        "split": ("split_m", "split_n"),
        "step_k": ("step_ka", "step_kb"),
    }
    uniform_shorthands = ("step_k",)

    def __init__(self) -> None:
        self.tiling = {
            **dict.fromkeys((*Blocks._fields, *Tiles._fields), _SIZE),
            **dict.fromkeys(("base_m", "base_n"), _SIZE._replace(multiple_of=FRACTAL_ROWS)),
            "buffers": Knob(2),
            "tile": Knob(2**40),
            "bypass_l2": _FLAG,
            "scalar": _FLAG,
        }

    def parse_layout(self, word: str, value: str) -> str | None:
        """Return the format that a word names in any of CANN's spellings."""
        return name if (name := format_name(word)) in self.layout_words else None

    def format_layout(self, layout: str) -> str:
        """Return the format's name."""
        return layout

    def read_layout(self, layout: Layout) -> str:
        """Return the name of a plan's format, which must be one that a pin can ask for."""
        check_name("format", layout.format, self.layout_words)
        return layout.format or ND

    def write_layout(self, layout: str) -> Layout:
        """Return a layout that has only the format's name."""
        return Layout(format=layout)

    def to_config(self, choice: Choice) -> KernelConfig[str]:
        """Return a checked config with its tiling sorted, so that equal tilings compare equal."""
        config = super().to_config(choice)
        return config._replace(tiling=tuple(sorted(config.tiling)))


KNOBS = CannKnobs()


def spell_out(tiling: Blocks | Tiles) -> dict[str, int]:
    """Return the fields of a tiling that a pin would have to set."""
    return {key: value for key, value in tiling._asdict().items() if _IMPLIED.get(key) != value}


def format_tiling(tiling: Mapping[str, int], name: str | None = None) -> str:
    """Return the pin for a tiling and a format. A grid of cores implies their number."""
    sizes = [each for each in tiling.items() if each[0] != "cores" or "split_m" not in tiling]
    return KNOBS.format(KernelConfig(name, tiling=tuple(sizes)))
