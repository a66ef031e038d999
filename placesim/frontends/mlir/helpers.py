"""The tensor ops of helper dialects, which turn up inside any exporter's file."""

import re
from itertools import islice

from placesim.frontends.mlir.dialect import Node
from placesim.ir import work
from placesim.ir.operators import vocabulary

OPERATOR_OF = vocabulary(
    {
        "matmul": """linalg.batch_matmul linalg.batch_matmul_transpose_b linalg.matmul
            linalg.matmul_transpose_b""",
        "scaled_dot_product_attention": "iree_linalg_ext.attention",
        "add": "arith.addf arith.addi",
        "sub": "arith.subf arith.subi",
        "mul": "arith.mulf arith.muli",
        "real_div": "arith.divf",
        "floor_div": "arith.divsi arith.divui",
        "neg": "arith.negf",
        "maximum": "arith.maximumf arith.maxnumf arith.maxsi",
        "minimum": "arith.minimumf arith.minnumf arith.minsi",
        "equal": "arith.cmpf arith.cmpi",
        "select": "arith.select",
        "bitwise": "arith.andi arith.ori arith.shli arith.shrsi arith.shrui arith.xori",
        "elementwise": "linalg.generic",
        "transcendental": "math.cos math.erf math.exp math.log math.rsqrt math.sin math.sqrt",
        "tanh": "math.tanh",
        "cast": """arith.extf arith.extsi arith.extui arith.fptosi arith.index_cast arith.sitofp
            arith.truncf arith.trunci arith.uitofp""",
        "slice_by_index": "flow.tensor.slice tensor.extract_slice",
        "slice_update": "flow.tensor.update tensor.insert tensor.insert_slice",
        "concat": "tensor.concat",
        "pad": "tensor.pad",
        "copy": "flow.tensor.clone",
        "transpose": "linalg.transpose",
        "reshape": """flow.tensor.bitcast flow.tensor.reshape tensor.collapse_shape
            tensor.expand_shape tensor.reshape""",
        "fill": "flow.tensor.splat linalg.fill tensor.splat",
        "send": "flow.tensor.transfer",
    }
)
_MAP = re.compile(r"affine_map<\([^()]*\)\s*->\s*\(([\w\s,]{0,200})\)>")


def describe(node: Node) -> None:
    """Fill in a node's operator."""
    node.operator = OPERATOR_OF.get(node.type)
    if node.type.endswith("transpose_b"):
        node.attrs["transpose_b"] = True
    if node.type == "linalg.generic":
        node.attrs = {}
        if "reduction" in node.text:
            _describe_contraction(node)
        elif re.search(r"\bmath\.", node.text):
            node.operator = "transcendental"


def _describe_contraction(node: Node) -> None:
    """Make a reducing linalg.generic a matmul if it multiplies and its maps only select axes.

    Any other reduction becomes an unknown op.
    """
    head = node.text.partition("ins(")[0]
    written = (
        node.aliases.get(each, each) for each in re.findall(r"#\w+|affine_map<[^<#]*?\)>", head)
    )
    maps = [found[1] for found in islice(filter(None, map(_MAP.match, written)), 4)]
    node.operator = None
    if len(maps) == 3 and re.search(r"arith\.mul[fi]", node.text):
        letters: dict[str, str] = {}
        left, right, out = (
            "".join(
                letters.setdefault(axis, chr(97 + len(letters)))
                for axis in each.replace(",", " ").split()
            )
            for each in maps
        )
        node.operator, node.attrs["equation"] = "matmul", (equation := f"{left},{right}->{out}")
        node.dims = work.contraction(equation, node.shapes(2)[:2])
