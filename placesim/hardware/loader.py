"""Profiles from TOML. Each file is flattened to dotted keys, so that layering is a dict merge."""

import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from placesim import files
from placesim.errors import PlacesimError, located, unknown_name
from placesim.hardware import products
from placesim.hardware.built_in_systems import (
    LISTED_SYSTEMS,
    SYSTEM_ALIASES,
    build_system,
    name_system,
)
from placesim.hardware.migrations import Layer, migrate
from placesim.hardware.schema import FORMAT_VERSION, Figure, Profile
from placesim.strict_models import Record, check_version, validating

ALIASES = {"ane": "apple-m4", "tenstorrent": "tt-n150", "ascend": "ascend-910b2"}

_TEMPLATES = {"roofline": "base/roofline.toml"}
_USUAL_STACKS = {"apple": "coreml", "ascend": "cann", "tenstorrent": "tt-mlir"}
_LLM_STACKS = {"apple": "coreml", "ascend": "vllm-ascend", "tenstorrent": "tt-transformers"}

_Figures = dict[str, Figure]
_IDENTITY = (
    *("format_version", "name", "description", "family", "chip", "architecture"),
    *("product", "stack", "sources", "fit"),
)
_FOLDER = products.FOLDER
# A system's or a product's path is that of no file: `_read_layer` makes its figures up.
_SYSTEMS = _FOLDER / "systems"
_PRODUCTS = _FOLDER / "products"
_CHIP_FOLDERS = (_FOLDER, _PRODUCTS)
_MOST_KEY_PARTS = 100
_TOO_DEEP = "the TOML is nested too deeply"


class _CitedValue(Record):
    value: Any
    source: str | None = None
    note: str | None = None


@cache
def profile_names() -> tuple[str, ...]:
    """Return the names of the built-in profiles."""
    return tuple(sorted(path.stem for path in _FOLDER.glob("*.toml")))


def is_built_in(name: str) -> bool:
    """Return whether a full name is that of a built-in chip, system or product."""
    if name in profile_names() or name_system(name, _list_chip_names()) == name:
        return True
    return any(product.name == name for product in products.list_products())


def is_system(hw: str | Path) -> bool:
    """Return whether a name or a file describes a system of several chips."""
    path = _find(hw, Path())
    return path.parent not in _CHIP_FOLDERS and _is_system(_merge_layers(path))


def hardware_name(hw: str | Path) -> str:
    """Return the full name of built-in hardware, or the file name of any other."""
    path = _find(hw, Path())
    return path.stem if path.resolve().parent in (*_CHIP_FOLDERS, _SYSTEMS) else path.name


def product_of(hw: str | Path) -> products.Product | None:
    """Return the iPhone, iPad or Mac that a name stands for. A user's file is none of them."""
    path = _find(hw, Path())
    return products.find_product(path.stem) if path.parent == _PRODUCTS else None


def stock_profile(hw: str | Path) -> Profile:
    """Return the chip as its vendor ships it, without the figures that a user's files change.

    That is the CANN .ini that the profile extends, or else the built-in profile that its `product`
    or its `chip` names. A profile of any other chip is its own stock.
    """
    profile, first = load_profile(hw), _find(hw, Path())
    for path, following in pairwise(() if first.parent in _CHIP_FOLDERS else _read_chain(first)):
        if following.parent == _FOLDER and _is_platform(path, files.read_text(path)):
            stock = load_profile(path)
            return stock if stock.chip == profile.chip else profile
    product = products.find_product(profile.product) if profile.product else None
    if product and product.chip == profile.chip:
        return load_profile(_PRODUCTS / f"{product.name}.toml")
    return load_profile(profile.chip) if profile.chip in profile_names() else profile


def boards_of(architecture: str) -> list[str]:
    """Return the names of the built-in profiles that have an architecture."""
    return [name for name in profile_names() if _read_architecture(name) == architecture]


@cache
def _read_architecture(name: str) -> str | None:
    # Top-level keys come before the first table, and the tables are slow to parse.
    head = (_FOLDER / f"{name}.toml").read_text("utf-8").partition("\n[")[0]
    return tomllib.loads(head).get("architecture")


def figures_of(hw: str | Path) -> _Figures:
    """Return the unvalidated figures of a file and of all that it extends."""
    return _merge_layers(_find(hw, Path()))


def load_profile(hw: str | Path, overrides: Mapping[str, Any] | None = None) -> Profile:
    """Load a profile by name, alias or path, with `overrides` by dotted key laid over it."""
    path = _find(hw, Path())
    figures = None if path.parent in _CHIP_FOLDERS else _merge_layers(path)
    with located(str(hw)):
        if figures and _is_system(figures):
            raise PlacesimError("this is a system of several chips. Name one chip here")
        profile = _validate(figures) if figures else _load_built_in(path)
    return with_overrides(profile, overrides) if overrides else profile


def with_overrides(profile: Profile, overrides: Mapping[str, Any]) -> Profile:
    """Return the profile with a user's values by dotted key. An unknown key raises."""
    with located("--set"):
        is_plain = overrides.keys() <= profile.figures.keys()
        known = profile.figures if is_plain else keys_of(profile)
        return changed_profile(profile, as_figures(overrides, known))


def as_figures(overrides: Mapping[str, Any], known: Collection[str]) -> _Figures:
    """Return a user's values as figures. A key that is not `known` raises."""
    for key in sorted(key for key in overrides if key not in known):
        raise unknown_name("key", key, known)
    return {key: Figure(_narrow_to_int(value), "override") for key, value in overrides.items()}


def keys_of(profile: Profile) -> list[str]:
    """Return the dotted keys that a user can set on a profile."""
    return [*profile.figures, *_list_optional_keys(profile)]


def published_profile(name: str) -> Profile:
    """Return a built-in chip at its published figures, from which its fit starts."""
    return _validate(_merge_layers(_FOLDER / "spec" / f"{name}.toml"))


def changed_profile(profile: Profile, figures: Mapping[str, Figure]) -> Profile:
    """Return the profile with other figures by dotted key, checked as a file's would be."""
    # The fit is most of a profile, and one that stays as it is needs no second check.
    is_refit = any(key.startswith("fit.") for key in figures)
    keys = set(_IDENTITY) - (set() if is_refit else {"fit"})
    identity = dict(_flatten(profile.model_dump(include=keys, exclude_none=True), ""))
    fit = {} if is_refit else {"fit": Figure(profile.fit)}
    return _validate(identity | fit | _overlay(profile.figures, figures))


def with_derived(profile: Profile, values: Mapping[str, tuple[float, str]]) -> Profile:
    """Return the profile with derived figures, each given as its value and what it follows from.

    If the user has set one of them, that raises.
    """
    changed = {}
    for key, (value, cause) in values.items():
        if (figure := profile.figures[key]).source == "override":
            raise PlacesimError(f"{key}: it follows from {cause}. Set those")
        if round(value, 9) != figure.value:
            changed[key] = replace(figure, value=round(value, 9))
    return changed_profile(profile, changed) if changed else profile


def profile_of(table: Mapping[str, Any]) -> Profile:
    """Return the profile of a parsed file that extends nothing."""
    return _validate(dict(_flatten(table, "")))


def _is_system(figures: _Figures) -> bool:
    return figures.get("family") == Figure("system")


def _find(hw: str | Path, beside: Path) -> Path:
    if isinstance(hw, str):
        name = ALIASES.get(hw.lower(), hw.lower())
        if name in profile_names():
            return _FOLDER / f"{name}.toml"
        if system := name_system(name, _list_chip_names()):
            return _SYSTEMS / f"{system}.toml"
        if not (Path(hw).suffix in (".toml", ".ini") or "/" in hw or files.is_file(beside / hw)):
            return _find_apple_name(hw)
    return beside / hw


def _find_apple_name(name: str) -> Path:
    """Return the path for a product's name or a bare chip's. Any other name raises."""
    if product := products.find_product(name):
        return _PRODUCTS / f"{product.name}.toml"
    if (chip := products.find_chip(name)) in profile_names():
        return _FOLDER / f"{chip}.toml"
    known = [*ALIASES, *profile_names(), *SYSTEM_ALIASES, *LISTED_SYSTEMS]
    known += (product.name for product in products.list_products())
    raise products.explain_unknown(name, profile_names()) or unknown_name("hardware", name, known)


def _list_chip_names() -> dict[str, str]:
    """Return the full name of each built-in chip, by that name and by any alias."""
    return ALIASES | {name: name for name in profile_names()}


@cache
def _load_built_in(path: Path) -> Profile:
    if path.parent == _PRODUCTS:
        figures, chip = _read_product(path.stem)
        return changed_profile(_load_built_in(chip), figures)
    return _validate(_merge_layers(path))


def _merge_layers(first: Path) -> _Figures:
    """Return a file's figures over those of all that it extends, each migrated if it is old."""
    chain = _read_chain(first)
    nearest = next((own["family"] for own in chain.values() if "family" in own), Figure(None))
    merged: _Figures = {}
    for at, (path, own) in enumerate(reversed(chain.items())):
        # A file is migrated as its own family, whatever a file that extends it makes of that.
        if isinstance(family := own.get("family", merged.get("family", nearest)).value, str):
            with located(str(first) if at == len(chain) - 1 else f"{first}: extends: {path}"):
                migrate(Layer(own, has_parent=at > 0), family)
        merged = _overlay(merged, own)
    return merged


def _overlay(base: _Figures, changes: Mapping[str, Figure]) -> _Figures:
    """Return `changes` over `base`. Where they only shrink a memory, its reserve shrinks too."""
    merged = base | dict(changes)
    for key in (key for key in changes if key.endswith(".capacity_bytes") and key in base):
        reserve_key = key.removesuffix("capacity_bytes") + "reserved_bytes"
        if reserve_key in changes or reserve_key not in base:
            continue
        match base[reserve_key].value, base[key].value, changes[key].value:
            case int(reserved), int(old), int(new) if 0 < new < old:
                note = f"the same share as of {old:,} B"
                merged[reserve_key] = Figure(reserved * new // old, "assumption", note)
    return merged


def _read_chain(first: Path) -> dict[Path, _Figures]:
    """Return the figures of a file and of each that it extends, nearest first."""
    layers: dict[Path, _Figures] = {}
    path: Path | None = first
    while path:
        with located(f"{first}: extends: {path}" if layers else _name_place(path)):
            own, parent = _read_layer(path)
            if (resolved := path.resolve()) in layers:
                raise PlacesimError("the profile extends itself")
        layers[resolved], path = own, parent
    return layers


def _name_place(path: Path) -> str:
    return path.stem if path.parent == _SYSTEMS else str(path)


def _is_platform(path: Path, text: str) -> bool:
    return path.suffix.lower() == ".ini" or bool(re.search(r"(?im)^[ \t]*\[SoCInfo\]", text))


def _read_layer(path: Path) -> tuple[_Figures, Path | None]:
    """Return the figures of one file, and the path of the file that it extends, if any."""
    if path.parent == _SYSTEMS:
        return dict(_flatten(build_system(path.stem, _SYSTEMS, load_profile), "")), None
    if path.parent == _PRODUCTS:
        return _read_product(path.stem)
    own, parent = (_read_built_in_file if _FOLDER in path.parents else _read_file)(path)
    return dict(own), parent


def _read_product(name: str) -> tuple[_Figures, Path]:
    if (product := products.find_product(name)) is None:
        raise PlacesimError("this is not a profile")
    return product.figures, _FOLDER / f"{product.chip}.toml"


@cache
def _read_built_in_file(path: Path) -> tuple[_Figures, Path | None]:
    """Read a file of the package once, since many chips extend the same ones."""
    return _read_file(path)


def _read_file(path: Path) -> tuple[_Figures, Path | None]:
    text = files.read_text(path, is_utf_8=_FOLDER in path.parents)
    if _is_platform(path, text):
        return _read_platform(path, text)
    data = _parse(text)
    check_version(data.get("format_version"), FORMAT_VERSION, "format_version")
    with located("extends"):
        parent = _find_parent(data.pop("extends", ""), path.parent)
    own = dict(_flatten(data, ""))
    for key in (key for key in own if re.fullmatch(r"members\.[^.]+\.profile", key)):
        if isinstance(name := own[key].value, str):
            with located(key):
                found = _find(name, path.parent)
            is_named = found.parent in _CHIP_FOLDERS
            own[key] = replace(own[key], value=name if is_named else str(found))
    chip = {"chip": Figure(path.stem)} if path.parent == _FOLDER else {}
    return {"name": Figure(path.stem), "description": Figure("")} | chip | own, parent


def _parse(text: str) -> dict[str, Any]:
    # tomllib's time and memory grow with the square of a key's parts.
    if re.search(rf"(?:\.[ \t]*[\w\"'-]+[ \t]*){{{_MOST_KEY_PARTS}}}", text):
        raise PlacesimError(_TOO_DEEP)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise PlacesimError(f"not valid TOML: {error}") from None
    except ValueError:
        raise PlacesimError("not valid TOML: a number has too many digits") from None
    except RecursionError:
        raise PlacesimError(_TOO_DEEP) from None


def _read_platform(path: Path, text: str) -> tuple[_Figures, Path]:
    from placesim.hardware import platform

    parent, figures = platform.read(text, path.name, figures_of)
    return {"name": Figure(path.stem)} | figures, _FOLDER / f"{parent}.toml"


def _find_parent(name: object, beside: Path) -> Path | None:
    if not isinstance(name, str) or "\0" in name:
        raise PlacesimError("must be a profile's name or path")
    if name in _TEMPLATES:
        return _FOLDER / _TEMPLATES[name]
    return _find(name, beside) if name else None


def _flatten(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Figure]]:
    if prefix.count(".") >= _MOST_KEY_PARTS:
        raise PlacesimError(_TOO_DEEP)
    for name, value in table.items():
        key = prefix + name
        if not isinstance(value, dict):
            yield key, Figure(_narrow_to_int(value))
        elif "value" in value:
            with validating(key):
                cited = _CitedValue.model_validate(value)
            yield key, Figure(_narrow_to_int(cited.value), cited.source, cited.note)
        else:
            yield from _flatten(value, f"{key}.")


def _narrow_to_int(value: Any) -> Any:
    """Turn a large whole float into an int, so that a count can be written as 8e9."""
    return int(value) if isinstance(value, float) and value >= 1e6 and value.is_integer() else value


def _validate(figures: _Figures) -> Profile:
    family, stack = (figures.get(key, Figure(None)).value for key in ("family", "stack"))
    usual = _read_stack(str(stack or _USUAL_STACKS.get(str(family), "generic")))
    usual = usual | read_llm_stack(str(family))
    with validating():
        return Profile.model_validate(nest(figures | usual | figures))


def read_llm_stack(family: str) -> _Figures:
    """Return how a family's vendor serves a language model."""
    return _read_stack(_LLM_STACKS.get(family, "generic"), "llm")


@cache
def _read_stack(name: str, folder: str = "stacks") -> _Figures:
    """Return what a vendor's software does, which holds wherever a profile does not say."""
    known = {path.stem: path for path in (_FOLDER / folder).glob("*.toml")}
    if name not in known:
        raise unknown_name("stack", name, sorted(known))
    with known[name].open("rb") as file:
        return dict(_flatten(tomllib.load(file), ""))


def nest(figures: Mapping[str, Figure]) -> dict[str, Any]:
    """Return the values as nested tables, with those that a user may set also under 'figures'."""
    tables: dict[str, Any] = {}
    by_path: dict[str, dict[str, Any]] = {}
    for key, figure in figures.items():
        path, _, name = key.rpartition(".")
        if (table := by_path.get(path)) is None:
            table = tables
            for section in key.split(".")[:-1]:
                table = table.setdefault(section, {})
                if not isinstance(table, dict):
                    raise PlacesimError(f"{key}: '{section}' is a value, not a table")
            by_path[path] = table
        if name in table:  # A value takes the place of a table, so no path into that holds.
            by_path = {}
        table[name] = figure.value
        cites = figure.source not in (None, "assumption", "override")
        if cites and f"sources.{figure.source}" not in figures:
            raise PlacesimError(f"{key}: its source '{figure.source}' is not under [sources]")
    if "figures" in tables:
        raise PlacesimError("figures: unknown key")
    shown = {key: each for key, each in figures.items() if key.partition(".")[0] not in _IDENTITY}
    return tables | {"figures": shown}


def _list_optional_keys(profile: Profile) -> Iterator[str]:
    yield from ("runtime.concurrent", "runtime.switch_ms")
    if profile.fit:
        yield "fit.enabled"
    if profile.family == "ascend":
        yield "rules.group_size"
    if profile.family == "apple" and "ane" in profile.devices:
        yield "rules.split_into_chunks"
        yield f"memories.{profile.devices['ane'].memory}.reserved_bytes"
    for device in profile.devices:
        yield from (f"devices.{device}.{key}" for key in ("vector_gflops", "overlaps", "headroom"))
        yield from (f"runtime.{table}.{device}" for table in ("launch_ms", "kernel_ms"))
