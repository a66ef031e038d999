"""A user's kernel configs: what they hold, what they answer, and handing them to a family."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from placesim import frontends
from placesim.errors import PlacesimError, located
from placesim.ir.kernel_catalog import Catalog, OpBinaries, Variant, slot_text
from placesim.lowering.kernels import Precompiled, Target


@dataclass(frozen=True, slots=True, kw_only=True)
class Binary:
    """One compiled kernel. A tensor is its dtype, with its format after a colon unless ND."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: dict[str, list[object]]
    """The values that it is compiled for, of the attributes that have any."""


@dataclass(frozen=True, slots=True, kw_only=True)
class KernelTable:
    """The binaries of one op on one chip."""

    op_type: str
    soc: str | None
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """Their names. An optional one ends with '?', and a list with '...'."""
    rules: tuple[str, ...]
    """How some are matched, where that is not by their exact dtype or for any shape."""
    binaries: tuple[Binary, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Lookup:
    """Which binary serves a signature."""

    signature: str
    op_type: str
    soc: str | None
    served_by: tuple[Binary, ...]
    nearest: Binary | None
    """On a miss."""
    differences: tuple[str, ...]


def with_kernels(family: Target, path: str | Path | Catalog | None) -> tuple[Target, Catalog]:
    """Return the family on which some configs decide dispatch, and those configs.

    They are those of a file or a folder, or those that a plan holds.
    """
    if path is None or path == ():
        return family, ()
    if not isinstance(family, Precompiled):
        raise PlacesimError(
            f"--kernels takes CANN's kernel configs, and {family.profile.name} is no Ascend chip"
        )
    if isinstance(path, tuple):
        return family.with_kernels(path, ()), path
    graph = frontends.read(path, {})
    if not graph.catalog:
        raise PlacesimError(f"--kernels {frontends.describe(path)}: this is no kernel config")
    return family.with_kernels(graph.catalog, graph.warnings), graph.catalog


def tables(catalog: Catalog) -> list[KernelTable]:
    """One for each config."""
    return [
        KernelTable(
            op_type=config.op_type,
            soc=config.soc,
            inputs=tuple(_names(config, "inputs")),
            outputs=tuple(_names(config, "outputs")),
            rules=tuple(dict.fromkeys(_rules(config))),
            binaries=tuple(map(_binary, config.variants)),
        )
        for config in catalog
    ]


def looked_up(catalog: Catalog, signature: str) -> Lookup:
    """The answer of the one config that a file or `--model` leaves."""
    from placesim.frontends.cann import matching

    if not catalog:
        raise PlacesimError("--signature is a question to a kernel config, and this is none")
    if len(catalog) > 1:
        first = catalog[0]
        example = "/".join(filter(None, (first.soc, first.op_type)))
        raise PlacesimError(
            f"--signature: there are {len(catalog):,} configs. Pick one, as in --model {example}"
        )
    with located(f"--signature '{signature}'"):
        answer = matching.look_up(catalog[0], matching.parse(signature))
    return Lookup(
        signature=signature,
        op_type=catalog[0].op_type,
        soc=catalog[0].soc,
        served_by=tuple(map(_binary, answer.served_by)),
        nearest=None if answer.served_by else _binary(answer.nearest),
        differences=tuple(map(str, answer.differences)),
    )


def _binary(variant: Variant) -> Binary:
    return Binary(
        name=variant.binary,
        inputs=tuple(map(slot_text, variant.inputs)),
        outputs=tuple(map(slot_text, variant.outputs)),
        attrs={name: list(values) for name, values in variant.attrs.items() if values},
    )


def _names(config: OpBinaries, side: str) -> Iterator[str]:
    for at, slots in enumerate(zip_longest(*(getattr(each, side) for each in config.variants))):
        slot = next(filter(None, slots), None)
        is_optional = None in slots or (slot and slot.is_optional)
        ending = "..." if slot and slot.is_list else "?" if is_optional else ""
        yield (slot.name if slot else str(at)) + ending


def _rules(config: OpBinaries) -> Iterator[str]:
    every = (slot for each in config.variants for slot in (*each.inputs, *each.outputs) if slot)
    for slot in every:
        if slot.by_width:
            yield f"{slot.name} takes any dtype of the same width"
        if slot.format_mode == "fixed":
            yield f"{slot.name} takes only the formats listed"
        if slot.shape is not None:
            yield f"{slot.name} takes the shape {list(slot.shape)}"
        if slot.queries:
            yield f"{slot.name} is looked up as {' or '.join(map(':'.join, slot.queries))}"
