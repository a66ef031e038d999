"""Predictions beside published timings, as the table of docs/accuracy.md.

Usage: python benchmarks/accuracy.py

No figure of a profile is fitted to these timings. The model was designed and its interval chosen
with them in view, so they test neither.
"""

import tempfile
from pathlib import Path

import placesim

WHISPER_SIZES = ("tiny", "base", "small", "medium")
# (who measured what, profile, policy, ms for each size). docs/accuracy.md names the sources.
WHISPER = (
    ("ANEForge's own export, chip unstated", "apple-m5-pro", "ane", (5.7, 12.2, 40.3, 117.6)),
    ("whisper.cpp Core ML, chip unstated", "apple-m5-pro", "ane", (11.2, 23.0, 77.2, 236.0)),
    ("whisper.cpp Core ML, M1 Ultra", "apple-m1-max", "ane", (18.88, 34.28, 114.99, 346.97)),
    ("whisper.cpp Core ML of 2023, M1 Pro", "apple-m1-max", "ane", (30, 64, 208, 1033)),
    ("whisper.cpp Metal, chip unstated", "apple-m5-pro", "gpu", (7.3, 13.5, 40.9, 120.0)),
    ("whisper.cpp BLAS, M1 Pro", "apple-m1-max", "cpu", (102, 220, 685, 1928)),
)
# Eight 3x3 convs on [1, 256, 64, 64], then: (last op, its call, its shape, ms on ANE, ms on CPU).
CONV_STACKS = (
    ("relu", "relu(x = y8)", "1, 256, 64, 64", 2.48, 9.91),
    ("slice to width 4", "slice_by_size(x = y8)", "1, 256, 64, 4", 2.01, 1.72),
    ("topk, 4 of the width", "topk(x = y8, axis = int32(3))", "1, 256, 64, 4", 8.0, 6.23),
    ("topk, all channels", "topk(x = y8, axis = int32(1))", "1, 256, 64, 64", 12.59, 11.08),
)


def conv_stack(call: str, shape: str) -> placesim.Graph:
    """The graph of one row of `CONV_STACKS`."""
    image = "tensor<fp16, [1, 256, 64, 64]>"
    weight = "tensor<fp16, [256, 256, 3, 3]>(BLOBFILE(offset = uint64({})))"
    convs = (f"{image} y{i + 1} = conv(x = y{i}, weight = {weight.format(i)});" for i in range(8))
    body = f"{' '.join(convs)} tensor<fp16, [{shape}]> out = {call};"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "stack.mil")
        path.write_text(f"program(1.3) {{ func main({image} y0) {{ {body} }} -> (out); }}")
        return placesim.load(path)


def main() -> None:
    """Print two Markdown tables, and how many timings the intervals hold."""
    inside: list[bool] = []

    def cell(graph: placesim.Graph, hw: str, policy: str, measured_ms: float) -> str:
        result = placesim.simulate(graph, hw, policy=policy)
        assert result.latency_ms
        assert result.interval_ms
        inside.append(result.interval_ms[0] <= measured_ms <= result.interval_ms[1])
        text = f"{measured_ms:g} ({measured_ms / result.latency_ms:.2f}x)"
        return text if inside[-1] else f"**{text}**"

    print(f"| Whisper encoder | Simulated as | {' | '.join(WHISPER_SIZES)} |\n{'|---' * 6}|")
    graphs = [placesim.load(f"zoo:whisper-{size}-encoder") for size in WHISPER_SIZES]
    for title, hw, policy, timings in WHISPER:
        cells = (cell(graph, hw, policy, ms) for graph, ms in zip(graphs, timings, strict=True))
        print(f"| {title} | {hw}, {policy} | {' | '.join(cells)} |")
    print(f"\n| Eight convs on an M4, then | ane | cpu |\n{'|---' * 3}|")
    for title, call, shape, ane_ms, cpu_ms in CONV_STACKS:
        graph = conv_stack(call, shape)
        cells = (cell(graph, "apple-m4", *each) for each in (("ane", ane_ms), ("cpu", cpu_ms)))
        print(f"| {title} | {' | '.join(cells)} |")
    print(
        f"\nThe interval holds {sum(inside)} of these {len(inside)} timings. "
        "It was chosen to cover most of them."
    )


if __name__ == "__main__":
    main()
