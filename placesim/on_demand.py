"""Frozen records whose costly fields are computed when they are first read."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields
from functools import cache, partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast

R = TypeVar("R", bound="OnDemand")
T = TypeVar("T")


class OnDemand:
    """The base of a slotted dataclass that `defer`, `evolve` and `derive` work on."""

    __slots__ = ("_derived", "_makers")
    _derived: dict[str, Any]
    _makers: dict[str, Callable[[], Any]]
    _derived_from: ClassVar[frozenset[str]] = frozenset()
    """The fields that derived values depend on."""

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name not in OnDemand.__slots__ and name not in self._makers:
                raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
            value = {} if name in OnDemand.__slots__ else self._makers[name]()
            object.__setattr__(self, name, value)
            return value


def defer(kind: type[R], makers: Mapping[str, Callable[[], Any]], **values: Any) -> R:
    """Make a record without running its checks. `makers` compute the fields that have no value."""
    record = object.__new__(kind)
    object.__setattr__(record, "_makers", dict(makers))
    for name, default in _list_defaults(cast("type", kind)).items():
        value = values.get(name, MISSING if name in makers else default)
        if value is not MISSING:
            object.__setattr__(record, name, value)
    return record


def evolve(record: R, **changes: Any) -> R:
    """Copy a record with changes, without checking it again or computing a deferred field."""
    names = _list_defaults(cast("type", type(record)))
    deferred = {
        name: partial(getattr, record, name) for name in record._makers.keys() - changes.keys()
    }
    values = {name: getattr(record, name) for name in names if name not in record._makers}
    copy = defer(type(record), deferred, **values | changes)
    if record._derived_from.isdisjoint(changes):
        object.__setattr__(copy, "_derived", record._derived)
    return copy


def postpone(record: R, **makers: Callable[[], Any]) -> R:
    """Copy a record, with some fields left to be computed when they are first read."""
    copy = evolve(record, **dict.fromkeys(makers, MISSING))
    copy._makers.update(makers)
    return copy


def derive(record: R, key: str, compute: Callable[[R], T]) -> T:
    """Return a value that follows from a record. It is computed once, and kept with the record."""
    if key not in record._derived:
        record._derived[key] = compute(record)
    value: T = record._derived[key]
    return value


@cache
def _list_defaults(kind: type) -> dict[str, Any]:
    return {field.name: field.default for field in fields(kind)}
