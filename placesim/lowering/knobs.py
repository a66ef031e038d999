"""What a user can set for one op: as the words of a pin, a plan's `Choice` and a `KernelConfig`."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from placesim.errors import PlacesimError, unknown_name
from placesim.ir import Choice, Layout

L = TypeVar("L", bound=Hashable)


class KernelConfig(NamedTuple, Generic[L]):
    """How one op is to run. What is left empty follows the file, or else the runtime's default."""

    layout: L | None = None
    """The layout of the op's output, in the target's own terms."""
    program: str | None = None
    tiling: tuple[tuple[str, int], ...] = ()
    fidelity: str | None = None

    @property
    def is_set(self) -> bool:
        """Whether it asks for anything."""
        return any(self)

    @property
    def lays_out(self) -> bool:
        """Whether it asks for more than a fidelity, and so takes the place of a file's config."""
        return bool(self.layout or self.program or self.tiling)

    def size(self, key: str) -> int:
        """Return a value of the tiling, or 0 if it is not set."""
        return dict(self.tiling).get(key, 0) if self.tiling else 0


NO_CONFIG: KernelConfig[Any] = KernelConfig()


class Knob(NamedTuple):
    """The whole numbers that one key of a tiling takes. A flag is written without a number."""

    most: int
    least: int = 1
    multiple_of: int = 1
    is_flag: bool = False


class Knobs(ABC, Generic[L]):
    """The vocabulary of a target's pins. Parsing, checking and printing all follow from it."""

    devices: ClassVar[Sequence[str]]
    """Those that take a config. A pin that names none of them is for the first."""
    layout_words: ClassVar[Sequence[str]]
    programs: ClassVar[Sequence[str]] = ()
    fidelities: ClassVar[Sequence[str]] = ()
    shorthands: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """Words that set several keys of the tiling at once, as 'base:128x256x64' does."""
    uniform_shorthands: ClassVar[Collection[str]] = ()
    """Those that also take one number for all of their keys."""
    tiling: Mapping[str, Knob]

    @abstractmethod
    def parse_layout(self, word: str, value: str) -> L | None:
        """Return the layout that `word:value` names, or None if it names none."""

    @abstractmethod
    def format_layout(self, layout: L) -> str:
        """Return the word that `parse_layout` reads."""

    @abstractmethod
    def read_layout(self, layout: Layout) -> L:
        """Check a plan's layout, and return it in the target's terms."""

    @abstractmethod
    def write_layout(self, layout: L) -> Layout:
        """Return a layout as a plan keeps it."""

    def overlay(self, config: KernelConfig[L], pin: KernelConfig[L]) -> KernelConfig[L]:
        """Return a config in which each part that the pin sets is the pin's."""
        return KernelConfig(*(pinned or own for pinned, own in zip(pin, config, strict=True)))  # type: ignore[arg-type]

    def restrict(self, config: KernelConfig[L], signature: Any) -> KernelConfig[L]:
        """Return the part of a config that can mean something for an op."""
        return config

    def parse(self, text: str) -> Choice:
        """Read and check a pin, such as 'height_sharded:56 act_block_h:2' or 'base:128x256x64'."""
        config, device, tiling = KernelConfig[L](), self.devices[0], dict[str, int]()
        fidelities = {name.lower(): name for name in self.fidelities}
        for given in re.findall(r"[^,+\s]+", text):
            word, _, value = given.lower().partition(":")
            if word in self.tiling or word in self.shorthands:
                tiling |= self._parse_sizes(word, value)
            elif layout := self.parse_layout(word, value):
                config = config._replace(layout=layout)
            elif value or word not in (*self.devices, *self.programs, *fidelities):
                words = (*self.devices, *self.layout_words, *self.programs, *fidelities)
                raise unknown_name("choice", given, (*words, *self.shorthands, *self.tiling))
            elif word in self.devices:
                device = word
            elif word in self.programs:
                config = config._replace(program=word)
            else:
                config = config._replace(fidelity=fidelities[word])
        choice = self.to_choice(config._replace(tiling=tuple(tiling.items())), device)
        self.to_config(choice)
        return choice

    def format(self, config: KernelConfig[L]) -> str:
        """Return the words that `parse` reads."""
        left, sizes = dict(config.tiling), []
        for word, keys in self.shorthands.items():
            if all(key in left for key in keys):
                sizes.append(f"{word}:{'x'.join(str(left.pop(key)) for key in keys)}")
        sizes += [key if self.tiling[key].is_flag else f"{key}:{n}" for key, n in left.items()]
        layout = self.format_layout(config.layout) if config.layout else None
        return " ".join(filter(None, (layout, config.program, *sizes, config.fidelity)))

    def to_config(self, choice: Choice) -> KernelConfig[L]:
        """Check a choice from a plan or a pin, and return it as a config."""
        layout = self.read_layout(choice.layout) if choice.layout else None
        check_name("program", choice.program, self.programs)
        check_name("fidelity", choice.fidelity, self.fidelities)
        for key, size in choice.tiling.items():
            check_name("tiling key", key, self.tiling)
            most, least, multiple_of, _ = self.tiling[key]
            if not least <= size <= most:
                raise PlacesimError(
                    f"{key}:{size} is out of range. It must be from {least} to {most:,}"
                )
            if size % multiple_of:
                raise PlacesimError(f"{key} must be a multiple of {multiple_of}")
        return KernelConfig(layout, choice.program, tuple(choice.tiling.items()), choice.fidelity)

    def to_choice(self, config: KernelConfig[L], device: str) -> Choice:
        """Return a config as a plan keeps it."""
        return Choice(
            device=device,
            layout=self.write_layout(config.layout) if config.layout else None,
            tiling=dict(config.tiling),
            fidelity=config.fidelity,
            program=config.program,
        )

    def _parse_sizes(self, word: str, value: str) -> dict[str, int]:
        keys = self.shorthands.get(word, (word,))
        if not value and self.tiling[keys[0]].is_flag:
            return {word: 1}
        sizes = value.split("x")
        if len(sizes) == 1 and word in self.uniform_shorthands:
            sizes *= len(keys)
        return dict(zip(keys, parse_numbers(word, sizes, len(keys)), strict=True))


def parse_numbers(word: str, texts: Sequence[str], count: int = 1) -> list[int]:
    """Return the `count` whole numbers that follow a pin's word, or raise with its right form."""
    if len(texts) != count or not all(re.fullmatch("[0-9]{1,15}", each) for each in texts):
        form = "x".join(["N"] * count)
        raise PlacesimError(f"write it as {word}:{form}, with a whole number for N")
    return [int(each) for each in texts]


def check_name(what: str, name: str | None, known: Collection[str]) -> None:
    """Raise unless a name is None or one of those known."""
    if name is not None and name not in known:
        if not known:
            raise PlacesimError(f"this chip's kernels have no {what} to choose")
        raise unknown_name(what, name, known)
