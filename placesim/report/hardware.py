"""Hardware profiles for the terminal."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from placesim import words
from placesim.report.layout import Cell, section, table, text

_HEADINGS = {
    "devices": "Hardware",
    "memories": "Hardware",
    "links": "Hardware",
    "runtime": "Runtime",
    "uncertainty": "Interval: the true time as a multiple of the prediction",
    "rules": "What the devices support",
    "estimator": "The vendor's own estimates, which decide placement and not time",
}


def listing(profiles: Sequence[Mapping[str, Any]]) -> RenderableType:
    """What `placesim hw` prints."""
    header = ("name", "devices", "TFLOP/s", "GB/s", "memory", "chip")
    rows = []
    for profile in profiles:
        device = profile["devices"][profile["accelerator"]]
        rows.append(
            (
                profile["name"] + "".join(f" ({alias})" for alias in profile["aliases"]),
                ", ".join(profile["devices"]),
                words.figure(device["matrix_tflops"]),
                words.figure(device["bandwidth_gb_per_s"]),
                words.size(profile["memories"][device["memory"]]["capacity_bytes"]),
                profile["description"],
            )
        )
    hint = "Rates are the accelerator's. `placesim hw NAME` shows each figure with its source."
    return Group(table("llrrrw", rows, header), Text(), text(hint, "dim"))


def page(profile: Mapping[str, Any]) -> RenderableType:
    """What `placesim hw NAME` prints. Its keys are those that `--set` takes."""
    sections: dict[str, list[tuple[Cell, Cell]]] = defaultdict(list)
    by_table = sorted(profile["figures"].items(), key=lambda item: item[0].split(".")[:-1])
    for key, figure in by_table:
        line = text(_shown(figure["value"]), "bold")
        if source := figure["source"]:
            line.append_text(
                text(f"  {source}", "not bold " + ("yellow" if source == "assumption" else "cyan"))
            )
        if note := figure["note"]:
            line.append_text(text(f"  {note}", "not bold dim"))
        sections[_HEADINGS[key.split(".")[0]]].append((key, line))
    titles = [title for title in dict.fromkeys(_HEADINGS.values()) if title in sections]
    return Group(
        text(": ".join(filter(None, (profile["name"], profile["description"]))), "bold"),
        *(section(title, table("lw", sections[title])) for title in titles),
        section("Sources", table("lw", profile["sources"].items())),
    )


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "none"
    return str(value).lower() if isinstance(value, bool) else str(value)
