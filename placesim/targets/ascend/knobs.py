"""A user's choice for one op, between the words of a pin and a plan's `Choice`."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from placesim.errors import PlacesimError, unknown_name
from placesim.frontends.cann import layouts
from placesim.frontends.cann.layouts import FRACTAL_ROWS, NC1HWC0, ND, NZ
from placesim.ir import Choice, Layout
from placesim.targets.ascend.cube import Blocks
from placesim.targets.ascend.rules import CUBE, VECTOR
from placesim.targets.ascend.vector import Tiles

_FORMATS = (ND, NZ, NC1HWC0)
_GROUPS = {
    "base": ("base_m", "base_n", "base_k"),
    "split": ("split_m", "split_n"),
    "step_k": ("step_ka", "step_kb"),
}
_FLAGS = ("bypass_l2", "scalar")
_KEYS = tuple(dict.fromkeys((*Blocks._fields, *Tiles._fields)))
_MOST = {"buffers": 2, "tile": 2**40, **dict.fromkeys(_FLAGS, 1)}
_USUAL_MOST = 2**16
# Values that say nothing, and that words leave out.
_IDLE = {"split_m": 0, "split_n": 0, "split_k": 1, **dict.fromkeys(_FLAGS, 0)}


class KernelConfig(NamedTuple):
    """What is left empty is as usual."""

    tiling: tuple[tuple[str, int], ...] = ()
    format: str | None = None

    @property
    def is_set(self) -> bool:
        """Whether it asks for anything."""
        return bool(self.tiling or self.format)


def pick_of(choice: Choice) -> KernelConfig:
    """A choice from a pin or from a plan, checked."""
    if choice.fidelity or choice.program:
        raise PlacesimError("an Ascend kernel has no fidelity or program to choose")
    name = (choice.layout.format or ND) if choice.layout else None
    if name and name not in _FORMATS:
        raise unknown_name("format", name, _FORMATS)
    for key, value in choice.tiling.items():
        if key not in _KEYS:
            raise unknown_name("tiling key", key, _KEYS)
        most = _MOST.get(key, _USUAL_MOST)
        if not 1 <= value <= most:
            raise PlacesimError(f"{key} must be from 1 to {most:,}, not {value:,}")
        if key in ("base_m", "base_n") and value % FRACTAL_ROWS:
            raise PlacesimError(f"{key} must be a multiple of {FRACTAL_ROWS}, a fractal's side")
    return KernelConfig(tuple(sorted(choice.tiling.items())), name)


def choice_of(config: KernelConfig, device: str) -> Choice:
    """As a plan keeps it."""
    layout = Layout(format=config.format) if config.format else None
    return Choice(device=device, layout=layout, tiling=dict(config.tiling))


def parse(text: str) -> Choice:
    """From words such as 'base:128x256x64 split:4x6' or 'ND tile:4096 buffers:1'."""
    tiling, name, device = dict[str, int](), None, CUBE
    for word in text.replace(",", " ").split():
        key, _, value = word.partition(":")
        if (key := key.lower()) in (CUBE, VECTOR):
            device = key
        elif layouts.format_name(word) in _FORMATS:
            name = layouts.format_name(word)
        elif key in _FLAGS and not value:
            tiling[key] = 1
        elif key in (*_GROUPS, *_KEYS):
            tiling |= _values(key, value)
        else:
            raise unknown_name("choice", word, [*_FORMATS, *_GROUPS, *_KEYS])
    choice = choice_of(KernelConfig(tuple(tiling.items()), name), device)
    pick_of(choice)
    return choice


def said(cut: Blocks | Tiles) -> dict[str, int]:
    """A tiling without the values that say nothing."""
    return {key: value for key, value in cut._asdict().items() if _IDLE.get(key) != value}


def text_of(tiling: Mapping[str, int], name: str | None = None) -> str:
    """Words that `parse` takes."""
    left, found = dict(tiling), [name] if name else []
    if "split_m" in left:
        left.pop("cores", None)
    for word, keys in _GROUPS.items():
        if all(key in left for key in keys):
            found.append(f"{word}:{'x'.join(str(left.pop(key)) for key in keys)}")
    return " ".join([*found, *(k if k in _FLAGS else f"{k}:{n}" for k, n in left.items())])


def _values(key: str, value: str) -> dict[str, int]:
    keys = _GROUPS.get(key, (key,))
    sizes = value.lower().split("x") * (2 if key == "step_k" and "x" not in value else 1)
    if len(sizes) != len(keys) or not all(re.fullmatch("[0-9]{1,15}", each) for each in sizes):
        raise PlacesimError(f"write it as {key}:{'x'.join('N' * len(keys))}, with whole numbers")
    return dict(zip(keys, map(int, sizes), strict=True))
