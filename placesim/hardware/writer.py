"""Writing a profile as TOML."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import tomlkit

from placesim.hardware.loader import read_llm_stack
from placesim.hardware.schema import FORMAT_VERSION, Figure, Fit, Profile


def write(profile: Profile, heading: str, parent: tuple[str, Profile] | None = None) -> str:
    """Return the text of a file that stands alone, or that extends `parent` by its name.

    Factors hold only for the rates that they were fitted at. A file that stands alone keeps those
    rates, whatever a later release makes of the profile that it came from.
    """
    extends, base = parent or (None, None)
    tables: dict[str, dict[str, Any]] = defaultdict(dict)
    tables[""] = {"format_version": FORMAT_VERSION, "extends": extends}
    identity = {"description", "family", "chip", "architecture", "product", "stack"}
    tables[""] |= profile.model_dump(include=identity)
    # No kernel's fit rests on the LLM stack, so a file follows later releases of that.
    llm_stack = read_llm_stack(profile.family)
    figures = {
        key: figure
        for key, figure in profile.figures.items()
        if (base is None or base.figures.get(key) != figure) and llm_stack.get(key) != figure
    }
    cited = {figure.source for figure in figures.values()}
    tables["sources"] = {key: text for key, text in profile.sources.items() if key in cited}
    for key, figure in sorted(figures.items(), key=lambda item: item[0].split(".")[:-1]):
        table, _, name = key.rpartition(".")
        tables[table][name] = _cited(figure)
    if profile.fit:
        tables |= _fit_tables(profile.fit)
    parts = (_table(name, table) for name, table in tables.items() if table)
    return "\n".join([f"# {heading}\n", *parts])


def _cited(figure: Figure) -> Any:
    if figure.source is None and figure.note is None:
        return figure.value
    return {"value": figure.value, "source": figure.source, "note": figure.note}


def _fit_tables(fit: Fit) -> dict[str, dict[str, Any]]:
    data = fit.model_dump(exclude_defaults=True)
    tables = {"fit": data}
    for device, fitted in data.pop("devices", {}).items():
        tables[f"fit.devices.{device}"] = fitted
        for name, entry in fitted.pop("classes", {}).items():
            tables[f"fit.devices.{device}.classes.{name}"] = entry
    return tables


def _table(name: str, table: Mapping[str, Any]) -> str:
    header = f"[{tomlkit.key(name.split('.')).as_string()}]\n" if name else ""
    return header + tomlkit.dumps(_filled(tomlkit.document(), table))


def _filled(container: Any, table: Mapping[str, Any]) -> Any:
    container.update({key: _inline(value) for key, value in table.items() if value is not None})
    return container


def _inline(value: Any) -> Any:
    if isinstance(value, Mapping):
        return _filled(tomlkit.inline_table(), value)
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(map(_inline, value))
        return array.multiline(any(isinstance(each, Mapping) for each in value))
    return value
