"""CANN's platform_config files (.ini), as changes to the nearest built-in Ascend profile."""

import configparser
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from placesim.errors import PlacesimError
from placesim.hardware.schema import Figure

SOURCE = "ini"

_SECTION = re.compile(r"(?im)^[ \t]*\[(?:version|SoCInfo|AICoreSpec)\]")
# By the design of the core, as AIC_version or Short_SoC_version names it.
_PROFILES = {
    "ascend-910a": ("aic-c-100", "ascend910"),
    "ascend-310p3": ("aic-m-200", "ascend310p"),
    "ascend-910b2": ("aic-c-220", "ascend910b", "ascend910_93"),
    "ascend-950pr": ("aic-c-310", "ascend950", "ascend910_95"),
}
_BUFFERS = {"l0a": "l0_a_size", "l0b": "l0_b_size", "l0c": "l0_c_size", "l1": "l1_size"}
_SMALL_CARD_BYTES = 2**35


class Platform(NamedTuple):
    """A file's figures, and the built-in profile that has the rest."""

    parent: str
    figures: dict[str, Figure]


def read(text: str, file: str, known: Sequence[str]) -> Platform:
    """Read a platform_config file. `known` has the names of the built-in profiles."""
    ini = _Ini(text)
    soc = ini.text("version", "soc_version") or file
    versions = {ini.text("version", key).lower() for key in ("aic_version", "short_soc_version")}
    cube = ini.number("socinfo", "cube_core_cnt", "ai_core_cnt")
    is_split = ini.text("socinfo", "cube_vector_combine").lower() == "split"
    is_split |= ini.given("socinfo", "vector_core_cnt") > cube
    values: dict[str, Any] = {
        "rules.cube_cores": cube,
        "rules.vector_cores": ini.number("socinfo", "vector_core_cnt") if is_split else cube,
        "rules.clock_ghz": ini.number("aicorespec", "cube_freq") / 1e3,
        "memories.ub.capacity_bytes": ini.number("aicorespec", "ub_size"),
        **{
            f"memories.{k}.capacity_bytes": ini.number("aicorespec", v) for k, v in _BUFFERS.items()
        },
    }
    # Some files leave these empty or at 0.
    sizes = {"memories.hbm.capacity_bytes": "memory_size", "rules.l2_bytes": "l2_size"}
    values |= {key: size for key, name in sizes.items() if (size := ini.given("socinfo", name))}
    parent = next((name for name, marks in _PROFILES.items() if versions & set(marks)), None)
    chip = re.sub(r"^ascend", "ascend-", soc.lower())
    if parent is None:
        parent = "ascend-910b2" if is_split else "ascend-310p3"
        values |= {"fit.enabled": False} if is_split else {}
        rest = f"placesim does not know its design, so its rates and rules are {parent}'s"
    else:
        is_small = 0 < values.get("memories.hbm.capacity_bytes", 0) <= _SMALL_CARD_BYTES
        parent = "ascend-910b4" if is_small and parent == "ascend-910b2" else parent
        parent = chip if chip in known and chip[:11] == parent[:11] else parent
        rest = f"its rates, rules and fit are {parent}'s"
    identity = {"description": f"{soc}, from {file}; {rest}", "chip": chip}
    identity[f"sources.{SOURCE}"] = f"Your platform_config file, {file}"
    figures = {
        key: Figure(value, None if "fit" in key else SOURCE) for key, value in values.items()
    }
    return Platform(parent, figures | {key: Figure(value) for key, value in identity.items()})


class _Ini:
    def __init__(self, text: str) -> None:
        first = _SECTION.search(text)
        parser = configparser.ConfigParser(
            delimiters=("=",), strict=False, allow_no_value=True, interpolation=None
        )
        try:
            parser.read_file(map(str.strip, text[first.start() if first else 0 :].split("\n")))
        except configparser.Error as error:
            raise PlacesimError(
                f"not a valid .ini file: {error.message.splitlines()[-1]}"
            ) from None
        self.sections = {name.lower(): name for name in parser.sections()}
        self.parser = parser

    def text(self, section: str, key: str) -> str:
        name = self.sections.get(section)
        return (name and self.parser[name].get(key)) or ""

    def given(self, section: str, key: str) -> int:
        """Return a key's whole number, or 0 if it is missing or empty."""
        value = self.text(section, key) or "0"
        if not re.fullmatch("[0-9]{1,18}", value):
            raise PlacesimError(
                f"[{self.sections[section]}] {key}: '{value}' is not a whole number"
            )
        return int(value)

    def number(self, section: str, *keys: str) -> int:
        """Return the first of the keys' values that is above 0, and raise if there is none."""
        if found := next(filter(None, (self.given(section, key) for key in keys)), 0):
            return found
        title = {"socinfo": "SoCInfo", "aicorespec": "AICoreSpec"}[section]
        raise PlacesimError(f"[{title}] {keys[-1]}: this key is required, and must be above 0")
