"""Public architectures as graphs, named `zoo:NAME`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from placesim.errors import unknown_name
from placesim.graph import Graph
from placesim.zoo import whisper

PREFIX = "zoo:"


@dataclass(frozen=True, slots=True)
class Model:
    """A built-in architecture."""

    title: str
    op_count: int
    """Lets a plan be matched without building every graph."""
    build: Callable[[int], Graph]
    """From a batch size."""


def _whisper_encoders() -> Iterator[tuple[str, Model]]:
    for variant, size in whisper.SIZES.items():
        name = f"whisper-{variant}-encoder"
        build = partial(whisper.encoder, name, size)
        yield name, Model(f"Whisper-{variant} encoder", 7 + 21 * size.layers, build)


MODELS = dict(_whisper_encoders())


def build(name: str, dims: Mapping[str, int]) -> Graph:
    """The graph of a built-in model. Its one free dimension is `batch`."""
    if name not in MODELS:
        raise unknown_name("zoo model", name, MODELS)
    for key in dims.keys() - {"batch"}:
        raise unknown_name("dimension", key, ["batch"])
    return MODELS[name].build(dims.get("batch", 1))
