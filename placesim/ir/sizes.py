"""The sizes that a user asks for by name, on their way to the source of a graph."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from placesim.errors import PlacesimError, unknown_name
from placesim.ir.graph import Graph
from placesim.ir.uncounted import Uncounted

CARRIED = ("batch", "seq")
"""The sizes that can be propagated through a graph whose source has no such dimension."""


class Sizes(dict[str, int]):
    """The sizes that a user asks for, by name.

    The caller propagates through the graph any size that the source does not set.
    """

    offered: tuple[str, ...] = ()
    """The dimensions that the source has."""
    open_axes: Mapping[str, str] = {}
    """The dimension that sets each dynamic 'INPUT.AXIS', where none is called 'batch'."""
    read_again: Callable[["Sizes"], Graph]
    """A function that gives the graph at other sizes and opens no file, if any are offered."""


def can_carry(name: str) -> bool:
    """Return whether a size's name is one of `CARRIED`, or has the form 'INPUT.AXIS'."""
    return name in CARRIED or bool(re.fullmatch(r".+\.\d+", name))


def offer_axes(asked: Mapping[str, int], open_axes: Mapping[str, str]) -> None:
    """Tell the caller which dimension sets each dynamic 'INPUT.AXIS', so it can find the batch."""
    if isinstance(asked, Sizes) and "batch" not in open_axes.values():
        asked.open_axes = {**asked.open_axes, **open_axes}


def offer(asked: Mapping[str, int], names: Iterable[str]) -> dict[str, int]:
    """Record that a source has the dimensions `names`, and return the sizes for it to handle.

    The source must set or refuse each of them. The caller propagates the others.
    """
    if not isinstance(asked, Sizes):
        return dict(asked)
    asked.offered = tuple(names)
    return {key: size for key, size in asked.items() if key in asked.offered or not can_carry(key)}


def no_such_size(name: str, cause: str) -> PlacesimError:
    """Return the error for a `--dim` on a source that has no flexible dimension."""
    return PlacesimError(f"--dim {name}: {cause}. Only batch, seq and INPUT.AXIS can be changed")


def check_names(names: Iterable[str], accepted: Collection[str], noun: str) -> None:
    """Raise for a name that is not accepted. `noun` is the source's word for a dimension."""
    for name in sorted(set(names).difference(accepted)):
        if not accepted:
            raise no_such_size(name, f"this model has no {noun}")
        raise unknown_name(noun, name, accepted)


class RunTimeSizes:
    """The sizes of one model that only a run can tell, each under a name that `--dim` takes.

    A reader meets them as it goes, so it can check the names that were asked for only at its end.
    """

    def __init__(self, asked: Mapping[str, int]) -> None:
        self._asked = asked
        self._names: dict[str, str] = {}
        self._taken: set[str] = set()
        self._stand_ins: dict[str, tuple[str, int]] = {}

    def name(self, tensor: str, part: int | str | None = None) -> str:
        """Return the name of a tensor's axis or other part, which needs no quotes in a shell."""
        key = tensor if part is None else f"{tensor}.{part}"
        if key not in self._names:
            stem = _sanitise_name(tensor)
            suffix = "" if part is None else f".{part}"
            name = stem + suffix
            while name in self._taken:
                name = f"{stem}_{len(self._taken)}{suffix}"
                stem += "_"
            self._names[key] = name
            self._taken.add(name)
        return self._names[key]

    def given(self, name: str) -> int | None:
        """Return the size that the user gave under this name, if any."""
        return self._asked.get(name)

    def gives_axis(self, tensor: str, axis: int) -> bool:
        """Return whether the user gave this axis a size, without offering its name."""
        return f"{_sanitise_name(tensor)}.{axis}" in self._asked

    def symbol(self, name: str, place: str, least: int = 0, most: int | None = None) -> int:
        """Return the size of a symbol that the file itself names, within its stated range."""
        size = self.size(self.name(name), place, max(least, 1), most)
        if size < least:
            raise PlacesimError(f"--dim {name}={size} is too small: it is at least {least:,}")
        return size

    def size(self, name: str, place: str, stand_in: int = 1, most: int | None = None) -> int:
        """Return the size that the user gave, or else record and return the stand-in."""
        if (size := self.given(name)) is None:
            return self._stand_ins.setdefault(name, (place, stand_in))[1]
        if most is not None and size > most:
            raise PlacesimError(f"--dim {name}={size} is too large: it can be at most {most:,}")
        return size

    def shape(
        self, tensor: str, known: Sequence[int | None], place: str, like: Sequence[int] = ()
    ) -> tuple[tuple[int, ...], bool]:
        """Return the shape with each open axis filled in, and whether any size is a stand-in.

        A stand-in is the size of that axis in `like`, or else 1.
        """
        axes = [self.name(tensor, at) if n is None else n for at, n in enumerate(known)]
        pairs = zip(axes, like or [1] * len(axes), strict=True)
        shape = tuple(self.size(n, place, other) if isinstance(n, str) else n for n, other in pairs)
        return shape, any(each in self._stand_ins for each in axes)

    def check(self, declared: Iterable[str], noun: str = "dynamic dimension") -> None:
        """Offer these sizes beside the `declared` ones, and raise for a name that is neither."""
        accepted = dict.fromkeys((*declared, *self._names.values()))
        check_names(offer(self._asked, accepted), accepted, noun)

    def uncounted(self, how: str = "Give") -> list[Uncounted]:
        """Return an entry for each place that has stand-ins. `how` goes before its flags."""
        places: dict[str, dict[str, int]] = {}
        for name, (place, size) in self._stand_ins.items():
            places.setdefault(place, {})[name] = size
        return [
            Uncounted(
                code="stand_in_size",
                message=f"Only a run can tell {place}, so it is counted as "
                f"{', '.join(f'{name}={size}' for name, size in sizes.items())}.",
                fix=f"{how} {' '.join(f'--dim {name}=N' for name in sizes)}.",
            )
            for place, sizes in places.items()
        ]


def _sanitise_name(tensor: str) -> str:
    stem = re.sub(r"[^\w.]+", "_", tensor, flags=re.ASCII).strip("_.")
    return stem if stem[:1].isalpha() else f"t{stem}"
