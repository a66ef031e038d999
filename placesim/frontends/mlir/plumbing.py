"""The statements that are no ops: constants, globals, lists, retypings and checks."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from placesim.errors import PlacesimError
from placesim.frontends.mlir import attributes, scalars
from placesim.frontends.mlir.program import Program, make_tensor
from placesim.frontends.mlir.syntax import Statement
from placesim.ir import Tensor, constant_folding
from placesim.ir.tensor import MAX_RANK
from placesim.names import by_name

Handler = Callable[[Program, Statement, list[Any], str], list[Any]]
"""A function from a statement, its operands' values and a result name to its results' values."""

_ONE_VALUE = re.compile(r'dense<[^\["]')
_PLACE = re.compile(r"\[(\d{1,9})\]|index = (\d{1,9})")


def _read_constant(program: Program, statement: Statement, _: list[Any], name: str) -> list[Any]:
    if "tensor" not in statement.text:
        return [scalars.parse_literal(statement.text)]
    [declared] = program.types.of_results(statement.text, 1)
    if declared is None:
        return [None]
    tensor = make_tensor(name, declared)
    if statement.op == "util.unfoldable_constant":  # IREE's tests feed a model with these.
        return [program.input(tensor)]
    tensor = replace(tensor, constant=True, value=scalars.parse_dense(statement.text, tensor))
    if _ONE_VALUE.search(statement.text) or tensor.elements == 1:
        return [constant_folding.broadcast_except(tensor, ())]
    is_shape = tensor.dtype in ("int32", "int64") and tensor.elements <= MAX_RANK
    if not (is_shape and tensor.value):
        program.literals.append(tensor)
    return [tensor]


def _read_empty(
    program: Program, statement: Statement, operands: list[Any], name: str
) -> list[Any]:
    [declared] = program.types.of_results(statement.text, 1)
    if declared is None or declared.shape is None:
        return [None]
    sizes = (each if type(each) is int else None for each in operands)
    known = [next(sizes, None) if size is None else size for size in declared.shape]
    shape, _ = program.sizes.shape(name, known, f"the shape of {name} on line {statement.line:,}")
    program.destinations.add(name)
    return [
        constant_folding.broadcast_except(
            replace(make_tensor(name, declared, shape), constant=True), ()
        )
    ]


def _read_dimension_size(
    program: Program, statement: Statement, operands: list[Any], name: str
) -> list[Any]:
    settings = attributes.parse(statement.head)
    axis = settings.get("dim", settings.get("dimension"))
    size = scalars.evaluate("tensor.dim", [*operands, axis])
    return [Tensor(name, (), "int32", constant=True, value=None if size is None else (size,))]


def _load(program: Program, statement: Statement, _: list[Any], __: str) -> list[Any]:
    return [program.load(statement)]


def _unpack(_: Program, statement: Statement, operands: list[Any], __: str) -> list[Any]:
    if not operands or not isinstance(operands[0], list):
        raise PlacesimError("the list that it unpacks is known only at run time")
    place = _PLACE.search(statement.head.partition(":")[0])
    return operands[0][int(place[1] or place[2]) if place else 0 :]


def _store(program: Program, _: Statement, operands: list[Any], __: str) -> list[Any]:
    program.stored += [each for each in operands[:1] if isinstance(each, Tensor)]
    return []


_TABLE: dict[str, Handler] = {
    """arith.constant chlo.constant mhlo.constant stablehlo.constant torch.tensor.literal
    torch.vtensor.literal ttir.constant ttnn.constant util.unfoldable_constant""": _read_constant,
    "tensor.empty ttir.empty ttnn.empty": _read_empty,
    """ml_program.global_load ml_program.global_load_const util.global.address
    util.global.load""": _load,
    "ml_program.global_store torch.overwrite.tensor.contents util.global.store": _store,
    """mhlo.tuple stablehlo.tuple tensor.from_elements torch.prim.ListConstruct
    torch.prim.TupleConstruct""": lambda _, __, operands, ___: [operands],
    """mhlo.get_tuple_element stablehlo.get_tuple_element torch.prim.ListUnpack
    torch.prim.TupleUnpack""": _unpack,
    "mhlo.get_dimension_size stablehlo.get_dimension_size": _read_dimension_size,
    "tensor.dim tensor.extract tensor.rank": lambda _, statement, operands, __: [
        scalars.evaluate(statement.op, operands)
    ],
    """cf.assert check.expect_almost_eq check.expect_almost_eq_const check.expect_eq
    check.expect_eq_const torch.bind_symbolic_shape torch.runtime.assert torch.symbolic_int
    ttir.dealloc ttnn.dealloc ttnn.deallocate ttnn.get_device""": lambda *_: [None],
}
HANDLERS = by_name(_TABLE)
STORED = frozenset(op for op, handler in HANDLERS.items() if handler in (_read_constant, _load))
"""The statements whose results are constants or globals."""

PASSING = frozenset(
    """builtin.unrealized_conversion_cast flow.tensor.barrier flow.tensor.tie_shape hal.tensor.alias
    hal.tensor.export hal.tensor.import mhlo.optimization_barrier sdy.reshard
    sdy.sharding_constraint stablehlo.optimization_barrier tensor.cast torch.copy.to_tensor
    torch.copy.to_vtensor torch.tensor_static_info_cast torch_c.from_builtin_tensor
    torch_c.to_builtin_tensor util.global.load.indirect util.optimization_barrier""".split()  # noqa: SIM905
)
"""The statements whose results are their operands."""
