"""Concrete sizes for the dynamic dimensions of a model's inputs."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from placesim.errors import MissingSizesError, PlacesimError, located
from placesim.frontends.onnx.values import Value, check_text, dtype_of
from placesim.ir import Tensor
from placesim.ir.sizes import check_names, offer, offer_axes

_BATCH = "batch"


def bind(declared: Sequence[Any], asked: Mapping[str, int]) -> tuple[dict[str, int], list[str]]:
    """Return the size of each dynamic dimension of these inputs, and the names that set them."""
    shapes = [_read_axes(info) for info in declared]
    names = list(dict.fromkeys(axis for shape in shapes for axis in shape if isinstance(axis, str)))
    leading = [] if _BATCH in names else [s[0] for s in shapes if s and isinstance(s[0], str)]
    accepted = [*names, _BATCH] if leading else names
    dims = offer(asked, accepted)
    pairs = zip(declared, shapes, strict=True)
    axes = {f"{info.name}.{at}": axis for info, shape in pairs for at, axis in enumerate(shape)}
    offer_axes(asked, {key: axis for key, axis in axes.items() if isinstance(axis, str)})
    # A name with a dot may be that of a run-time size, which is met later.
    if accepted:
        check_names((name for name in dims if "." not in name), accepted, "dynamic dimension")
    sizes = {**dict.fromkeys(leading if _BATCH in dims else (), dims.get(_BATCH, 0)), **dims}
    if unbound := [name for name in names if name not in sizes]:
        options = " ".join(f"--dim {shlex.quote(f'{name}=N')}" for name in unbound)
        message = f"the inputs have no size for {', '.join(unbound)}. Give {options}"
        raise MissingSizesError(message, unbound)
    return {name: sizes[name] for name in names}, accepted


def make_value(info: Any, sizes: Mapping[str, int]) -> Value:
    """Return the value of an input, at the sizes that `bind` gave."""
    shape = tuple(sizes[axis] if isinstance(axis, str) else axis for axis in _read_axes(info))
    element_type = info.type.tensor_type.elem_type
    with located(f"input '{info.name}'"):
        return Value(Tensor(info.name, shape, dtype_of(element_type)), element_type)


def _read_axes(info: Any) -> list[int | str]:
    """Return the size of each axis of an input, or its name where it has no size."""
    name = check_text(info.name)
    if not info.type.tensor_type.HasField("shape"):
        raise PlacesimError(f"input '{name}' is not a tensor of known rank. Export it with a shape")
    return [_read_axis(dim, f"{name}.{i}") for i, dim in enumerate(info.type.tensor_type.shape.dim)]


def _read_axis(dim: Any, place: str) -> int | str:
    # Some exporters write -1 or '?' for a dimension without a name.
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    return place if dim.dim_param in ("", "?") else check_text(dim.dim_param)
