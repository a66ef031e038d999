"""The periods that `placesim place` finds for the graphs of Tarnawski et al., NeurIPS 2020.

Usage: python benchmarks/pipelines.py FOLDER

The folder holds layer_graphs/ and operator_graphs/, from msr-fiddle/dnn-partitioning on GitHub.
Each time is of one whole command at its default limit.
"""

import json
import sys
from pathlib import Path

from loading import measure

MOST_SECONDS, TOLERANCE = 10, 1e-4
# What the authors' dynamic program gives. For InceptionV3 it is that of their linear variant.
AUTHORS = {
    "layer_graphs/bert24_inference": 17.7899,
    "layer_graphs/bert24_training": 41.7458,
    "layer_graphs/gnmt_inference": 32.9107,
    "layer_graphs/resnet50_inference": 33.7747,
    "layer_graphs/inceptionv3_inference": 51.5519,
    "operator_graphs/bert_l-3_inference": 27.9186,
    "operator_graphs/bert_l-3_training": 65.3031,
    "operator_graphs/bert_l-6_training": 72.865,
    "operator_graphs/bert_l-12_inference": 147.478,
    "operator_graphs/resnet50_inference": 124.349,
    "operator_graphs/resnet50_training": 255.194,
}


def main(folder: str) -> int:
    """Print the table. The status is 1 if a file misses the target."""
    print("| Graph | Nodes | Authors | Contiguous | Any split | Gain | Bound | Gap | Time |")
    print("|---" + "|--:" * 8 + "|")
    missed = False
    for path in sorted(Path(folder).glob("*_graphs/*_[it][nr]*.json*")):
        name = f"{path.parent.name}/{path.name.partition('.')[0]}"
        seconds, _, output = measure("place", str(path))
        best, theirs = json.loads(output), AUTHORS.get(name)
        period, staged = best["period_ms"], best["contiguous_period_ms"]
        missed |= bool(theirs) and (period > theirs * (1 + TOLERANCE) or seconds > MOST_SECONDS)
        print(
            f"| {name.replace('_graphs/', ': ')} | {len(best['ops']):,} | {theirs or ''} "
            f"| {staged:.4f} | {period:.4f} | {max(1 - period / staged, 0):.1%} "
            f"| {best['lower_bound_ms']:.2f} | {best['gap_pct']:.1f}% | {seconds:.1f} s |",
            flush=True,
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
