"""Each notebook runs from top to bottom in a real kernel, and ends as its story says."""

import pytest

from helpers import ROOT

nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")

# A calibration times its networks round after round. Two rounds show that it works.
FEWER_ROUNDS = "from placesim.calibration import session; session._MOST_ROUNDS = 2"
ENDINGS = {
    "choosing-a-chip": ["ascend-910b3: batches of"],
    "hardware-for-an-llm": ["gives the most for each chip", "Room for"],
    "leaving-the-ane": ["2 ops are off the ANE", "Every op runs on the ANE."],
    "tenstorrent-layout-review": ["create_sharded_memory_config", "fits: False"],
}


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.stem)
def test_it_runs(path):
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(FEWER_ROUNDS))
    nbclient.execute(notebook, cwd=str(path.parent), timeout=300)
    outputs = [each for cell in notebook.cells for each in cell.get("outputs", ())]
    printed = "".join(each.get("text", "") for each in outputs)
    assert all(words in printed for words in ENDINGS[path.stem])
    assert {"image/png", "text/html"} <= {kind for each in outputs for kind in each.get("data", ())}
