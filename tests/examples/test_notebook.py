from pathlib import Path

import nbclient
import nbformat

NOTEBOOK = Path(__file__).parents[2] / "examples" / "tour.ipynb"
QUICK = "EPOCHS, MINUTES, SAMPLES = 1, 0.01, 1000"
CHECKS = """
import torch
assert torch.allclose(simplified(example), filters(example), atol=1e-4)
macs = [netslim.summary(each, example).macs for each in (dense, weights, filters, simplified)]
assert macs[0] == macs[1] == macs[2] > 5 * macs[3]
assert netslim.evaluate(student, test).top1 > netslim.evaluate(simplified, test).top1
"""


def test_the_notebook_runs_and_shows_what_it_says(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):  # so that no kernel or profile of the user's is used
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    notebook = nbformat.read(NOTEBOOK, 4)
    (settings,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    settings.source += f"\n{QUICK}"
    notebook.cells.append(nbformat.v4.new_code_cell(CHECKS))
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=None, startup_timeout=300)
    shown = [
        out.data for cell in notebook.cells for out in cell.get("outputs", ()) if "execution_count" in out
    ]
    assert sum("image/png" in each for each in shown) == 3
    assert sum("<table>" in each.get("text/html", "") for each in shown) == 7
    assert (tmp_path / "netslim-out" / "tour" / "model.html").exists()
