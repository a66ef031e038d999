"""The ops of a mixture of experts, whose matmuls read only the experts that tokens are sent to."""

from math import ceil, log, sqrt
from typing import NamedTuple

from placesim.frontends.llm.decoder_net import DecoderNet
from placesim.ir import MatmulDims, Tensor
from placesim.ir.builder import make_op
from placesim.ir.decoder import Experts, Split


class ExpertLoad(NamedTuple):
    """The work of the busiest rank, for which all others wait."""

    experts: int
    """The experts that it holds."""
    active: int
    """Those of them that get a token."""
    rows: int
    """The pairs of a token and one of its experts."""


def estimate_load(spec: Experts, tokens: int, split: Split) -> ExpertLoad:
    """Return the expected load if each token picks its experts at random.

    `tokens` are those of one group of data-parallel attention. The busiest of n ranks is about
    sqrt(2 ln n) standard deviations above the mean.
    """
    tokens, ranks, held = tokens * split.dp, split.ep, spec.count // split.ep
    mean = tokens * spec.chosen / ranks
    rows = max(round(mean + sqrt(2 * mean * (1 - 1 / ranks) * log(ranks))), 1)
    rows = min(rows, tokens * min(spec.chosen, held))
    active = round(held * (1 - (1 - rows / tokens / held) ** tokens))
    return ExpertLoad(held, max(active, 1), rows)


def add_experts(net: DecoderNet, name: str, x: Tensor, spec: Experts) -> Tensor:
    """Add the routed and the shared experts, whose result is still to be summed over the ranks."""
    batch, seq, width = x.shape
    load, split = estimate_load(spec, batch * seq, net.split_degrees), net.split_degrees
    tokens = net.reshape(f"{name}:tokens", x, (batch * seq, width))
    shares, chosen = route(net, f"{name}.gate", tokens, spec)
    operands, exchanging = {"x": tokens, "indices": chosen}, split.ep if split.dp > 1 else 1
    rows = net.op(f"{name}:dispatch", "gather", operands, (load.rows, width), axis=0)
    rows = net.collective(f"{name}:send_tokens", "all_to_all", rows, exchanging)
    both = multiply_by_experts(
        net, f"{name}.experts.gate_up_proj", rows, 2 * spec.expert.width, spec, load
    )
    gate, up = net.split(f"{name}.experts:halves", both, 1, 2)
    gate = net.activate(f"{name}.experts.act_fn", gate, spec.expert.activation)
    rows = net.multiply(f"{name}.experts:gate", gate, up)
    rows = multiply_by_experts(net, f"{name}.experts.down_proj", rows, width, spec, load)
    rows = net.collective(f"{name}:return_tokens", "all_to_all", rows, exchanging)
    y = net.reshape(f"{name}:sequences", _combine(net, name, rows, shares), x.shape)
    return add_shared_experts(net, name, x, y, spec)


def route(net: DecoderNet, name: str, tokens: Tensor, spec: Experts) -> tuple[Tensor, ...]:
    """Add the router, and return each token's share and index of each expert that it picks."""
    if spec.scales_router:
        tokens = net.rms_norm(f"{name}.norm", tokens)
    scores = net.linear(name, tokens, spec.count, spec.expert.has_bias)
    scores = net.op(f"{name}:score", spec.scoring, {"x": scores})
    if spec.scales_router:
        scale = net.weight(f"{name}.per_expert_scale", spec.count)
        scores = net.multiply(f"{name}:scale", scores, scale)
    return net.top_k(f"{name}:choose", scores, spec.chosen)


def multiply_by_experts(
    net: DecoderNet, name: str, rows: Tensor, features: int, spec: Experts, load: ExpertLoad
) -> Tensor:
    """Add the product of each row with the matrix of its expert."""
    count, depth = rows.shape
    operands = [("x", rows), ("weight", net.matrix(name, load.experts, depth, features))]
    if spec.expert.has_bias:
        operands.append(("bias", net.weight(f"{name}.bias", load.experts, features)))
    outputs = [Tensor(name, (count, features), net.dtype)]
    attrs = {"experts": load.experts, "active_experts": load.active}
    dims, operator = MatmulDims(batch=1, m=count, k=depth, n=features), "grouped_matmul"
    op = make_op(name, operator, operator, operands, outputs, attrs, dims=dims, module=name)
    return net.add(op)[0]


def add_shared_experts(net: DecoderNet, name: str, x: Tensor, y: Tensor, spec: Experts) -> Tensor:
    """Return the routed experts' result `y`, plus that of any shared experts on `x`."""
    if not spec.shared:
        return y
    return net.sum(f"{name}:add_shared", y, run_shared_experts(net, name, x, spec))


def run_shared_experts(net: DecoderNet, name: str, x: Tensor, spec: Experts) -> Tensor:
    """Add the MLP that every token goes through, with its gate if it has one."""
    assert spec.shared
    shared = net.mlp(f"{name}.shared_experts", x, spec.shared)
    if spec.gates_shared:
        gate = net.linear(f"{name}.shared_expert_gate", x, 1)
        gate = net.op(f"{name}.shared_expert_gate:sigmoid", "sigmoid", {"x": gate})
        shared = net.multiply(f"{name}:gate_shared", shared, gate)
    return shared


def _combine(net: DecoderNet, name: str, rows: Tensor, shares: Tensor) -> Tensor:
    """Add each token's weighted sum of its experts' rows, of which a rank has only some."""
    (tokens, chosen), (count, width) = shares.shape, rows.shape
    # A token has this many rows here, on average and rounded up.
    held = min(ceil(count / tokens), chosen)
    if count != tokens * held:
        operands = {
            "x": rows,
            "indices": net.input(Tensor(f"{name}:places", (tokens * held,), "int32")),
        }
        rows = net.op(f"{name}:order", "gather", operands, (tokens * held, width), axis=0)
    if held < chosen:
        shares = net.slice(f"{name}:own_shares", shares, 1, 0, held)
    rows = net.reshape(f"{name}:by_token", rows, (tokens, held, width))
    rows = net.multiply(
        f"{name}:weigh", rows, net.reshape(f"{name}:shares", shares, (tokens, held, 1))
    )
    return net.op(f"{name}:combine", "reduce_sum", {"x": rows}, (tokens, width), axes=(1,))
