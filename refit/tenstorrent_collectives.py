"""The public timings of collectives on Tenstorrent's chips, as rows of a trace."""

import csv
from collections.abc import Iterator

from placesim.frontends.mlir.dialect import Node
from placesim.frontends.traces import Row
from placesim.ir import Attribute, Layout, Tensor
from refit import DATA

PATH = "collectives/collectives.csv"


def read_collectives() -> Iterator[tuple[str, Row]]:
    """Yield each timing of today's algorithms, with the system that it is of.

    One source names no system. Its largest transfers reach 8 to 11 GB/s, which is one link of a
    Wormhole, so it is taken for a T3K.
    """
    for cells in csv.DictReader((DATA / "tenstorrent" / PATH).read_text().splitlines()):
        if "old" in cells["topology"]:
            continue
        chips, shape = int(cells["devices"]), tuple(map(int, cells["shape"].split("x")))
        axis = int(cells["dim"] or len(shape) - 1)
        part = (*shape[:axis], shape[axis] // chips, *shape[axis + 1 :])
        layout = Layout(block=(32, 32), memory="dram", sharding="interleaved")
        tensors = [Tensor("", each, cells["dtype"], layout=layout) for each in (shape, part)]
        given, made = tensors if cells["op"] == "reduce_scatter" else reversed(tensors)
        attrs: dict[str, Attribute] = {"kernel_name": cells["op"], "group_size": chips}
        attrs |= {"topology": cells["topology"], "num_links": int(cells["links"] or 0)}
        op = Node("", cells["op"], [given], [made], attrs, operator=cells["op"]).op()
        is_unnamed = cells["system"] == "not stated"
        row = Row(
            0,
            f"{cells['op']} {cells['shape']}",
            float(cells["device_us"]) / 1e3,
            op,
            chip="wormhole" if is_unnamed else "blackhole",
        )
        yield f"{chips} chips, {'T3K' if is_unnamed else cells['system']}", row
