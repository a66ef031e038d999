"""The kernels of a mixture of experts, under each of vllm-ascend's ways to move the tokens."""

from typing import Literal

from placesim.frontends.llm.experts import (
    ExpertLoad,
    add_shared_experts,
    estimate_load,
    run_shared_experts,
)
from placesim.integers import ceil_div
from placesim.ir import MatmulDims, Tensor
from placesim.ir.decoder import Experts, Split
from placesim.targets.ascend.llm.kernel_net import Engine, KernelNet, is_unpacked

Dispatch = Literal["all-gather", "MC2", "all-to-all"]


def select_dispatch(engine: Engine, spec: Experts, split: Split, tokens: int) -> Dispatch:
    """Return how tokens reach their experts, as `select_moe_comm_method` decides it."""
    rules, generation = engine.rules, engine.generation
    if split.ep == 1 or generation == "310P":
        return "all-gather"
    has_room = tokens <= rules.mc2_tokens
    if generation == "A2":
        is_spread = spec.count // split.ep <= rules.a2_mc2_most_experts
        is_wide = split.ep >= rules.a2_mc2_least_ranks
        return "MC2" if has_room and is_spread and is_wide else "all-gather"
    if has_room:
        return "MC2"
    return "all-gather" if generation == "950" and split.ep <= spec.chosen else "all-to-all"


def add_experts(net: KernelNet, name: str, x: Tensor, spec: Experts) -> Tensor:
    """Add the routed and the shared experts, and return their sum over all ranks."""
    split, tokens = net.split_degrees, net.step.tokens
    load, way = estimate_load(spec, tokens, split), select_dispatch(net.engine, spec, split, tokens)
    routed = net.rms_norm(f"{name}.gate.norm", x) if spec.scales_router else x
    logits = net.linear(f"{name}.gate", routed, spec.count, spec.expert.has_bias)
    if way == "all-gather":
        y = _run_gathered(net, name, x, logits, spec, load)
        return net.all_reduce(f"{name}:all_reduce", add_shared_experts(net, name, x, y, spec))
    y = _run_exchanged(net, name, x, logits, spec, load, is_direct=way == "MC2")
    if not spec.shared:
        return y
    # The routed experts' result is whole already, so only the shared one is summed over the ranks.
    shared = run_shared_experts(net, name, x, spec)
    return net.sum(f"{name}:add_shared", y, net.all_reduce(f"{name}:all_reduce", shared))


def _run_gathered(
    net: KernelNet, name: str, x: Tensor, logits: Tensor, spec: Experts, load: ExpertLoad
) -> Tensor:
    """Let every rank see all tokens, and return its own experts' part of their results."""
    dp, (batch, seq, width) = net.split_degrees.dp, x.shape
    tokens = net.collective(f"{name}:gather_tokens", "all_gather", x, dp, (batch * dp, seq, width))
    shape = (batch * dp, seq, spec.count)
    logits = net.collective(f"{name}:gather_logits", "all_gather", logits, dp, shape)
    shares, chosen = _choose(net, name, logits, batch * dp * seq, spec)
    rows = _permute(net, name, "MoeInitRoutingV3", tokens, chosen, load.rows)
    rows = _run_own_experts(net, name, rows, spec, load)
    y = _unpermute(net, f"{name}:combine", rows, shares, tokens.shape)
    return net.collective(f"{name}:return_tokens", "reduce_scatter", y, dp, x.shape)


def _run_exchanged(
    net: KernelNet,
    name: str,
    x: Tensor,
    logits: Tensor,
    spec: Experts,
    load: ExpertLoad,
    *,
    is_direct: bool,
) -> Tensor:
    """Send each rank's share of the tokens to their experts, and gather the results.

    MC2's dispatch and combine are one kernel each, which also sorts or adds up the rows. Otherwise
    the ranks first exchange their counts, and sort the rows on both sides of HCCL's all-to-all.
    """
    split, width = net.split_degrees, x.shape[-1]
    own = ceil_div(net.step.tokens, split.tp)
    shares, chosen = _choose(net, name, logits, own, spec)
    dtype = net.find_input_dtype(f"{name}.experts.gate_up_proj")

    def exchange(step: str, kernel: str, rows: Tensor, count: int, **others: Tensor) -> Tensor:
        operands = {"x": rows, **others}
        return net.launch(
            f"{name}:{step}",
            kernel,
            "all_to_all",
            operands,
            (count, width),
            dtypes=[rows.dtype],
            group_size=split.ep,
            is_direct=is_direct,
        )[0]

    if is_direct:
        # A collective costs by its first operand, so a view stands for the busiest rank's rows.
        rows = net.emit(f"{name}:rows", "identity", [("x", x)], (load.rows, width), dtype=dtype)
        rows = exchange("dispatch", "MoeDistributeDispatchV2", rows, load.rows, indices=chosen)
        rows = _run_own_experts(net, name, rows, spec, load)
        y = exchange("combine", "MoeDistributeCombineV2", rows, own, shares=shares)
    else:
        [counts] = net.launch(
            f"{name}:count",
            "Histogram",
            "reduce_sum",
            {"x": chosen},
            (1, spec.count),
            dtypes=["int32"],
        )
        shape = (split.ep, spec.count)
        counts = net.collective(f"{name}:gather_counts", "all_gather", counts, split.ep, shape)
        rows = _permute(net, name, "MoeTokenPermute", x, chosen, own * spec.chosen)
        rows = exchange("dispatch", "AllToAll", rows, load.rows, counts=counts)
        rows = _run_own_experts(net, name, _reorder(net, f"{name}:by_expert", rows), spec, load)
        rows = _reorder(net, f"{name}:by_rank", rows)
        rows = exchange("return", "AllToAll", rows, own * spec.chosen)
        y = _unpermute(net, f"{name}:combine", rows, shares, (own, width))
    if split.tp == 1:
        return net.reshape(f"{name}:sequences", y, x.shape)
    return net.collective(f"{name}:gather_results", "all_gather", y, split.tp, x.shape)


def _choose(
    net: KernelNet, name: str, logits: Tensor, tokens: int, spec: Experts
) -> tuple[Tensor, ...]:
    """Add the gating kernel, and return each token's share and index of each of its experts."""
    shape, dtypes = (tokens, spec.chosen), (net.dtype, "int32")
    return net.launch(
        f"{name}.gate:choose",
        "MoeGatingTopK",
        "softmax",
        {"x": logits},
        shape,
        shape,
        dtypes=dtypes,
    )


def _permute(
    net: KernelNet, name: str, kernel: str, x: Tensor, chosen: Tensor, rows: int
) -> Tensor:
    """Add the kernel that sorts tokens by their experts, and quantises them if those want it."""
    dtype, operands = (
        net.find_input_dtype(f"{name}.experts.gate_up_proj"),
        {"x": x, "indices": chosen},
    )
    shape = (rows, x.shape[-1])
    return net.launch(f"{name}:permute", kernel, "gather", operands, shape, dtypes=[dtype])[0]


def _reorder(net: KernelNet, name: str, rows: Tensor) -> Tensor:
    return net.launch(
        name, "MoeTokenPermute", "copy", {"x": rows}, rows.shape, dtypes=[rows.dtype]
    )[0]


def _unpermute(
    net: KernelNet, name: str, rows: Tensor, shares: Tensor, shape: tuple[int, ...]
) -> Tensor:
    operands = {"x": rows, "shares": shares}
    return net.launch(name, "MoeTokenUnpermute", "add", operands, shape)[0]


def _run_own_experts(
    net: KernelNet, name: str, rows: Tensor, spec: Experts, load: ExpertLoad
) -> Tensor:
    """Add both grouped matmuls. In W8A8, the first also gates and quantises its result."""
    first, second = f"{name}.experts.gate_up_proj", f"{name}.experts.down_proj"
    expert, width = spec.expert, rows.shape[-1]
    is_int8 = net.find_input_dtype(first) == net.find_input_dtype(second) == "int8"
    if is_int8 and expert.activation == "silu" and net.engine.generation != "310P":
        rows = _multiply(net, first, rows, 2 * expert.width, spec, load, is_gated=True)
    else:
        rows = _multiply(net, first, rows, 2 * expert.width, spec, load)
        rows = net.gate(f"{name}.experts.act_fn", rows, expert.activation)
    return _multiply(net, second, rows, width, spec, load)


def _multiply(
    net: KernelNet,
    name: str,
    rows: Tensor,
    features: int,
    spec: Experts,
    load: ExpertLoad,
    *,
    is_gated: bool = False,
) -> Tensor:
    count, depth = rows.shape
    weight = net.declare_matrix(name, (load.experts, depth, features), depth)
    operands = {"x": net.quantise(name, rows), "weight": weight}
    if spec.expert.has_bias:
        operands["bias"] = net.weight(f"{name}.bias", load.experts, features)
    return net.launch(
        name,
        "GroupedMatmulSwigluQuant" if is_gated else "GroupedMatmul",
        "grouped_matmul",
        operands,
        (count, features // 2 if is_gated else features),
        dtypes=["int8"] if is_gated else [],
        dims=MatmulDims(batch=1, m=count, k=depth, n=features),
        experts=load.experts,
        active_experts=load.active,
        unpacks_weights=is_unpacked(net.choose_scheme(name)),
        fused_operators=("gated_activation",) if is_gated else (),
    )[0]
