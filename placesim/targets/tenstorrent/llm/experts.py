"""Mixtures of experts: Mixtral's as in mixtral_moe.py, and any other with sparse matmuls."""

from dataclasses import replace

from placesim.frontends.llm.experts import ExpertLoad, add_shared_experts, estimate_load
from placesim.integers import ceil_div
from placesim.ir import Attribute, MatmulDims, Tensor
from placesim.ir.builder import make_op
from placesim.ir.decoder import Experts
from placesim.targets.tenstorrent.llm.mesh import MIXTRAL, SIDE
from placesim.targets.tenstorrent.llm.precision import BF16
from placesim.targets.tenstorrent.llm.ttnn_net import TtnnNet
from placesim.targets.tenstorrent.passes.dtypes import WEIGHT_DTYPE
from placesim.targets.tenstorrent.storage import TILE
from placesim.targets.tenstorrent.written_calls import CALL_CONFIG

_MOST_ROWS = 1024


def add_experts(net: TtnnNet, name: str, x: Tensor, spec: Experts) -> Tensor:
    """Add the routed and the shared experts, whose result is still to be summed over the chips."""
    config = "mcast_in0" if net.is_one_tile else net.multicast(x.shape[-1], _MOST_ROWS)
    scores = net.project(f"{name}.gate", x, spec.count, BF16, config)
    scores = net.call(f"{name}.gate:score", spec.scoring, {"x": scores})
    shares, chosen = net.top_k(f"{name}.gate:choose", scores, spec.chosen)
    if net.decoder.model_type == MIXTRAL and net.split_degrees.dp == 1:
        y = _run_every_expert(net, name, x, shares, spec)
    else:
        y = _run_chosen_experts(net, name, x, shares, chosen, spec)
    return add_shared_experts(net, name, x, y, spec)


def _run_every_expert(net: TtnnNet, name: str, x: Tensor, shares: Tensor, spec: Experts) -> Tensor:
    """Put every token through all of a chip's experts, and weigh the unchosen ones by zero."""
    width = spec.expert.width * spec.count // net.split_degrees.ep
    y = net.mlp(f"{name}.experts", x, replace(spec.expert, width=width))
    share = net.call(f"{name}:share", "reduce_sum", {"x": shares}, (1, net.rows, 1), axes=(-1,))
    return net.call(f"{name}:weigh", "mul", {"x": y, "y": share})


def _run_chosen_experts(
    net: TtnnNet, name: str, x: Tensor, shares: Tensor, chosen: Tensor, spec: Experts
) -> Tensor:
    """Gather each expert's tokens, multiply them by its matrices, and sum each token's results."""
    split, width, dtypes = net.split_degrees, x.shape[-1], net.dtypes
    load, chips = estimate_load(spec, net.step.tokens, split), split.ep if split.dp > 1 else 1
    operands = {"x": x, "indices": chosen}
    rows = net.call(f"{name}:dispatch", "gather", operands, (load.rows, width), axis=1)
    rows = net.exchange(f"{name}:send_tokens", "all_to_all", rows, chips)
    module, inner = f"{name}.experts", spec.expert.width
    both = _multiply(net, f"{module}.gate_up_proj", rows, 2 * inner, dtypes.gate_up, spec, load)
    rows = net.gate(
        module, [*net.split(f"{module}:halves", both, 1, 2)], spec.expert.activation, ""
    )
    rows = _multiply(net, f"{module}.down_proj", rows, width, dtypes.down, spec, load)
    rows = net.exchange(f"{name}:return_tokens", "all_to_all", rows, chips)
    held = min(ceil_div(load.rows, net.step.tokens), spec.chosen)
    operands = {"x": rows, "indices": chosen}
    rows = net.call(f"{name}:order", "gather", operands, (held, net.rows, width), axis=0)
    shares = net.call(f"{name}:shares", "tile", {"x": shares}, (held, net.rows, 1))
    rows = net.multiply(f"{name}:weigh", rows, shares)
    return net.call(f"{name}:combine", "reduce_sum", {"x": rows}, x.shape, axes=(0,))


def _multiply(
    net: TtnnNet, name: str, x: Tensor, features: int, dtype: str, spec: Experts, load: ExpertLoad
) -> Tensor:
    """Add a sparse matmul, which reads the matrix of each expert that has a token."""
    rows, depth = x.shape
    operands = [("x", x), ("weight", net.weight(f"{name}.weight", load.experts, depth, features))]
    if spec.expert.has_bias:
        operands.append(("bias", net.weight(f"{name}.bias", load.experts, features)))
    # Of the two programs, it takes that which has work for more cores.
    down, across = ceil_div(rows, load.active * TILE), ceil_div(features, TILE)
    is_thin = min(across, SIDE * SIDE) >= min(down, SIDE) * min(across, SIDE) and down < SIDE
    attrs: dict[str, Attribute] = {
        "experts": load.experts,
        "active_experts": load.active,
        CALL_CONFIG: "mcast_in0" if is_thin else net.multicast(depth, _MOST_ROWS),
        WEIGHT_DTYPE: net.dtypes.for_checkpoint(dtype, net.find_format(name)),
    }
    outputs, operator = [Tensor(name, (rows, features), BF16)], "grouped_matmul"
    dims = MatmulDims(batch=1, m=rows, k=depth, n=features)
    op = make_op(name, operator, operator, operands, outputs, attrs, dims=dims, module=name)
    return net.add(op)[0]
