"""Results as plain data."""

from dataclasses import is_dataclass
from typing import Any

_SCALARS = frozenset((str, int, float, bool, type(None)))


def as_dict(record: Any, *left_out: str) -> dict[str, Any]:
    """Like `dataclasses.asdict`, which copies every number and takes five times as long."""
    names = record.__dataclass_fields__
    return {name: _plain(getattr(record, name)) for name in names if name not in left_out}


def _plain(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return as_dict(value) if is_dataclass(value) else value
