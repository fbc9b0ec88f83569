import io
import pickle

import pytest
from IPython.core.formatters import DisplayFormatter
from PIL import Image

from netslim import NetslimError, plots


def test_a_figure_shows_in_a_notebook_that_never_imported_pyplot():
    canvas, _ = plots.figure(("Time (s)", "Loss"))
    shown, _ = DisplayFormatter().format(pickle.loads(pickle.dumps(canvas)))
    assert Image.open(io.BytesIO(shown["image/png"])).size == (624, 456)


def test_four_panels_make_a_square():
    _, panels = plots.figure(*[("x", "y")] * 4)
    assert panels[3].get_subplotspec().get_geometry() == (2, 2, 3, 3)


def test_an_unknown_format_is_refused_and_leaves_no_file(tmp_path):
    with pytest.raises(NetslimError, match="Change the suffix"):
        plots.saved(plots.figure(("x", "y"))[0], tmp_path / "plot.txt")
    assert not list(tmp_path.iterdir())
