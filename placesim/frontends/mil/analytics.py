"""The annotations of `analytics.mil`: what Core ML's compiler estimated and chose."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from placesim.errors import PlacesimError
from placesim.frontends.mil.syntax import strip_types
from placesim.ir import Recorded, Recording
from placesim.ir.recording import MAX_MS, device_of

_BACKENDS = {"ane": "ane", "mps_graph": "gpu/mps_graph"}
_LAUNCH = re.compile(r"Launch_(\w+)_ms")
_SWITCH = re.compile(r"Src_(\w+?)_Dest_(\w+)_ms")


def read_record(attrs: Mapping[str, Any]) -> Recorded | None:
    """Return the compiler's record of one statement, or None if it has none."""
    if "SelectedBackend" not in attrs:
        return None
    selected, support = (
        strip_types(attrs["SelectedBackend"]),
        strip_types(attrs.get("BackendSupport")),
    )
    if not isinstance(selected, str):
        raise PlacesimError("SelectedBackend must be a string")
    supported = None
    if isinstance(support, list):
        backends = (_name_backend(str(name)) for name in support if name != "unsupported")
        supported = tuple(dict.fromkeys(map(device_of, backends)))
    estimates, messages = (
        _read_pairs(attrs, "EstimatedRuntime"),
        _read_pairs(attrs, "ValidationMessage"),
    )
    return Recorded(
        backend=_name_backend(selected),
        supported=supported,
        estimates_ms={
            _name_backend(name): _check_time_ms(ms, "EstimatedRuntime") for name, ms in estimates
        },
        rejections={device_of(_name_backend(name)): str(text) for name, text in messages},
    )


def read_recording(attrs: Mapping[str, Any], records: Iterable[Recorded]) -> Recording:
    """Return the planner's constants in a function's attributes, and the devices it weighed."""
    launch_ms, switch_ms = {}, {}
    for key, value in attrs.items():
        if match := _LAUNCH.fullmatch(key):
            launch_ms[_name_backend(match[1])] = _check_time_ms(strip_types(value), key)
        elif match := _SWITCH.fullmatch(key):
            switch_ms[f"{_name_backend(match[1])}>{_name_backend(match[2])}"] = _check_time_ms(
                strip_types(value), key
            )
    devices = {device_of(backend) for backend in launch_ms}
    for record in records:
        devices.update((record.device, *(record.supported or ()), *record.rejections))
    return Recording(
        family="apple", devices=tuple(sorted(devices)), launch_ms=launch_ms, switch_ms=switch_ms
    )


def _name_backend(name: str) -> str:
    return _BACKENDS.get(name, f"cpu/{name}")


def _check_time_ms(value: Any, key: str) -> float:
    if type(value) not in (int, float) or not 0 <= value < MAX_MS:
        raise PlacesimError(f"{key} must be a time in milliseconds")
    return float(value)


def _read_pairs(attrs: Mapping[str, Any], key: str) -> list[tuple[str, Any]]:
    pairs = strip_types(attrs.get(key, []))
    if not isinstance(pairs, list) or any(not isinstance(p, list) or len(p) != 2 for p in pairs):
        raise PlacesimError(f"{key} must be a dict by backend")
    return [(str(name), value) for name, value in pairs]
