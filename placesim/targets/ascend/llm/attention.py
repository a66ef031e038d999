"""The kernels of attention with grouped heads, as in vllm-ascend's attention_v1.py."""

from placesim.ir import AttentionDims, Tensor
from placesim.ir.decoder import Attention
from placesim.targets.ascend.llm.kernel_net import KernelNet

# QKNormRopeFusionPass takes only heads of this size, in bf16.
_FUSED_HEAD = 128


def add_attention(net: KernelNet, name: str, x: Tensor, spec: Attention) -> Tensor:
    """Add a layer's attention, whose result is still to be summed over the ranks."""
    query_width, key_width = spec.heads * spec.size, spec.kv_heads * spec.size
    widths = {"query": query_width}
    widths |= {} if spec.shares_cache else {"key": key_width, "value": key_width}
    widths |= {"gate": query_width} if spec.has_gate else {}
    # Keys that also serve as values are taken to have their part of the merged matrix twice.
    joined = net.linear(f"{name}.qkv_proj", x, sum(widths.values()), spec.has_bias)
    prepare = _prepare_in_one_kernel if _has_one_kernel(net, spec) else _prepare_in_steps
    parts = prepare(net, name, joined, spec, widths)
    if not spec.shares_cache:
        cache = net.declare_cache(f"{name}:kv", spec.cache_width, spec.window)
        new = {role: parts[role] for role in ("key", "value")}
        if cache.dtype == "int8":
            new = {role: _quantise(net, f"{name}:quantise_{role}", t) for role, t in new.items()}
        net.caches[spec.window] = net.write_pages(f"{name}:write", "ScatterPaKvCache", cache, **new)
    cache = net.caches[spec.window]
    operands = {"query": parts["query"], "cache": cache}
    operands |= {"sinks": net.weight(f"{name}.sinks", spec.heads)} if spec.has_sinks else {}
    dims = AttentionDims(
        batch=net.step.batch * spec.heads,
        queries=net.step.seq,
        keys=cache.shape[2],
        key_size=spec.size,
        value_size=spec.size,
    )
    y = net.attend_by_kernel(
        f"{name}:attend",
        "FusedInferAttentionScore",
        operands,
        dims,
        (spec.heads, spec.kv_heads),
        is_causal=True,
        window=spec.window if spec.window < dims.keys else 0,
    )
    if spec.has_gate:
        y = net.multiply(
            f"{name}:gated", y, net.activate(f"{name}:sigmoid", parts["gate"], "sigmoid")
        )
    return net.linear(f"{name}.o_proj", y, x.shape[-1], spec.has_output_bias)


def _has_one_kernel(net: KernelNet, spec: Attention) -> bool:
    """Return whether a Triton kernel splits, normalises and rotates the projection.

    vllm-ascend patches such kernels into Qwen3.5 and MiniMax-M2, and its compiler finds others.
    """
    if net.engine.generation == "310P":
        return False
    if net.decoder.model_type.startswith(("qwen3_5", "minimax_m2")):
        return True
    is_plain = spec.qk_norm == "head" and not (spec.has_gate or spec.has_value_norm)
    is_usual = spec.size == _FUSED_HEAD and net.dtype == "bf16"
    # Gemma's norms add 1 to their weights, which the pattern does not match.
    is_gemma = net.decoder.model_type.startswith("gemma")
    return net.engine.is_compiled and is_plain and is_usual and not is_gemma


def _prepare_in_one_kernel(
    net: KernelNet, name: str, joined: Tensor, spec: Attention, widths: dict[str, int]
) -> dict[str, Tensor]:
    size = widths["query"] + widths["key"] if spec.qk_norm == "projection" else 2 * spec.size
    operands = {"x": joined, "gamma": net.weight(f"{name}.qk_norm.weight", size)}
    if spec.qk_norm == "projection" and net.split_degrees.tp > 1:
        shape = (*joined.shape[:-1], 2)
        [squares] = net.launch(
            f"{name}:squares",
            "SplitQkvVariance",
            "reduce_sum",
            {"x": joined},
            shape,
            dtypes=["fp32"],
        )
        operands["squares"] = net.all_reduce(f"{name}.qk_norm:all_reduce", squares)
    shapes = ((*joined.shape[:-1], width) for width in widths.values())
    parts = net.launch(f"{name}:split", "SplitQkvRmsNormRope", "rms_norm", operands, *shapes)
    return dict(zip(widths, parts, strict=True))


def _prepare_in_steps(
    net: KernelNet, name: str, joined: Tensor, spec: Attention, widths: dict[str, int]
) -> dict[str, Tensor]:
    parts = {"query": joined}
    if len(widths) > 1:
        parts = {role: net.cut(f"{name}:{role}", joined, width) for role, width in widths.items()}
    rotated: list[str] = [role for role in ("query", "key") if role in parts]
    normalised = [*rotated] if spec.qk_norm else []
    normalised += ["value"] if spec.has_value_norm and "value" in parts else []
    for role in normalised:
        module, x = f"{name}.{role[0]}_norm", parts[role]
        is_whole = spec.qk_norm == "projection"
        if not is_whole:
            x = net.reshape(f"{module}:heads", x, (x.elements // spec.size, spec.size))
        is_sharded = is_whole and net.split_degrees.tp > 1
        parts[role] = net.rms_norm(module, x, has_weight=role != "value", is_sharded=is_sharded)
    if spec.rotated:
        results = net.rotate_together(f"{name}:rotate", [parts[role] for role in rotated])
        parts |= zip(rotated, results, strict=True)
    return parts


def _quantise(net: KernelNet, name: str, x: Tensor) -> Tensor:
    return net.launch(name, "AscendQuantV2", "quantize", {"x": x}, x.shape, dtypes=["int8"])[0]
