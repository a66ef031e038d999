"""Hardware profiles for the terminal."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from placesim.formatting import (
    format_bytes,
    format_number,
    format_ratio,
    format_si,
    format_value,
    name_hardware,
    pluralise,
)
from placesim.report.layout import Cell, section, table, text

_HEADINGS = {
    "devices": "Hardware",
    "memories": "Hardware",
    "members": "Hardware",
    "links": "Hardware",
    "runtime": "Runtime",
    "uncertainty": "Interval where nothing is fitted, as multiples of the prediction",
    "rules": "The runtime's rules and settings",
    "llm": "How a language model is served",
    "estimator": "The vendor's own estimates, which decide placement and not time",
}


def listing(
    profiles: Sequence[Mapping[str, Any]],
    systems: Sequence[Mapping[str, Any]],
    products: Sequence[Mapping[str, Any]],
) -> RenderableType:
    """Return what `placesim hw` prints. A blank line parts each series of chips from the next."""
    header = ("name", "TFLOP/s", "GB/s", "memory", "ops", "models", "chip, or devices with it")
    rows: list[tuple[str, ...]] = []
    for _, series in groupby(profiles, key=_name_series):
        rows += (_format_profile(profile, products) for profile in sorted(series, key=_rank_tier))
        rows.append(())
    rows += [(each["name"], "", "", "", "", "", each["description"]) for each in systems]
    hint = (
        "Figures are the accelerator's. 'ops' and 'models' are the held-out median errors on "
        "single ops and on (so many) whole models, or 'borrowed' where only other chips were "
        "timed. `placesim hw NAME` shows each figure with its source. A device's name works too, "
        "such as 'iPhone 16 Pro': `placesim hw iphones`, `ipads` and `macs` list them."
    )
    return Group(table("lrrrrrw", rows, header), Text(), text(hint, "dim"))


def devices(products: Sequence[Mapping[str, Any]]) -> RenderableType:
    """Return what `placesim hw iphones` prints."""
    rows = (
        (
            each["name"],
            str(each["year"]),
            each["chip"],
            format_bytes(each["memory_bytes"]),
            " ".join(each["identifiers"]),
        )
        for each in products
    )
    hint = "The memory is that of the smallest configuration. `placesim hw NAME` gives the sources."
    header = ("name", "year", "chip", "memory", "identifiers")
    return Group(table("lrlrw", rows, header), Text(), text(hint, "dim"))


def page(profile: Mapping[str, Any]) -> RenderableType:
    """Return what `placesim hw NAME` prints. Its keys are those that `--set` takes."""
    sections: dict[str, list[tuple[Cell, Cell]]] = defaultdict(list)
    by_table = sorted(profile["figures"].items(), key=lambda item: item[0].split(".")[:-1])
    for key, figure in by_table:
        line = text(format_value(figure["value"]), "bold")
        if source := figure["source"]:
            line.append_text(
                text(f"  {source}", "not bold " + ("yellow" if source == "assumption" else "cyan"))
            )
        if note := figure["note"]:
            line.append_text(text(f"  {note}", "not bold dim"))
        sections[_HEADINGS[key.split(".")[0]]].append((key, line))
    titles = [title for title in dict.fromkeys(_HEADINGS.values()) if title in sections]
    sources, name = profile["sources"], name_hardware(profile["name"], profile.get("product"))
    return Group(
        text(": ".join(filter(None, (name, profile["description"]))), "bold"),
        *([text(note)] if (note := (profile["fit"] or {}).get("note")) else ()),
        *(section(title, table("lw", sections[title])) for title in titles),
        *(_render_fit(profile["fit"]) if profile["fit"] else ()),
        *([section("Sources", table("lw", sources.items()))] if sources else ()),
    )


def _name_series(profile: Mapping[str, Any]) -> str:
    return (
        re.split(r"\d", profile["name"])[0] if profile["family"] == "apple" else profile["family"]
    )


def _rank_tier(profile: Mapping[str, Any]) -> str:
    """Return a key that sorts by name, but puts a Pro before its Max."""
    return str(profile["name"]).replace("-pro", "-1")


def _format_profile(
    profile: Mapping[str, Any], products: Sequence[Mapping[str, Any]]
) -> tuple[str, ...]:
    device = profile["devices"][profile["accelerator"]]
    names = [each["name"] for each in products if each["chip"] == profile["name"]]
    return (
        profile["name"] + "".join(f" ({alias})" for alias in profile["aliases"]),
        format_number(device["matrix_tflops"]),
        format_number(device["bandwidth_gb_per_s"]),
        format_bytes(profile["memories"][device["memory"]]["capacity_bytes"]),
        *_format_errors(profile),
        names[0] + (", ..." if names[1:] else "") if names else profile["description"],
    )


def _format_errors(profile: Mapping[str, Any]) -> Iterator[str]:
    """Yield the accelerator's error on single ops, and then that on whole models."""
    fitted = (profile["fit"] or {}).get("devices", {}).get(profile["accelerator"], {})
    for key in ("op_error", "model_error"):
        if not (error := fitted.get(key)):
            yield ""
        elif error["left_out"] == "other chips":
            yield "borrowed"
        else:
            count = f" ({error['cases']:,})" if key == "model_error" else ""
            yield format_ratio(error["median_error"]) + count


def _render_fit(fit: Mapping[str, Any]) -> Iterator[RenderableType]:
    for device, fitted in fit["devices"].items():
        facts = [
            (
                label,
                f"{format_ratio(error['median_error'])} at the median, and "
                f"{format_ratio(error['coverage'])} in interval, over "
                f"{pluralise(error['cases'], 'timing')} with {error['left_out']} left out",
            )
            for label, key in (("Single ops", "op_error"), ("Whole models", "model_error"))
            if (error := fitted[key])
        ]
        if fitted["model_interval"]:
            facts.append(
                ("A model's interval", f"at least {_format_interval(fitted['model_interval'])}")
            )
        rows = (
            (
                name,
                f"{entry['rows']:,}",
                " to ".join(map(format_si, entry["flops"])),
                " to ".join(map(format_bytes, entry["bytes"])),
                _format_interval(entry["interval"]),
            )
            for name, entry in fitted["classes"].items()
            if entry["dtypes"]
        )
        header = ("class", "own rows", "FLOPs fitted", "bytes fitted", "90% interval")
        yield section(f"Fit of the {device}", table("lw", facts), table("lrlll", rows, header))
    data = (
        (
            f"{each['rows']:,}",
            " ".join(filter(None, (each["repository"], each["path"])))
            + (f" @{each['commit'][:8]}" if each["commit"] else ""),
        )
        for each in fit["data"]
    )
    yield section("Measurements", table("rw", data, ("rows", "file")))


def _format_interval(factors: Mapping[str, float] | None) -> str:
    return (
        f"{factors['low']:.2g} to {format_number(factors['high'], 2)} times"
        if factors
        else "assumed"
    )
