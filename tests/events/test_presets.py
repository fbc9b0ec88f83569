import pytest

from netslim import NetslimError
from netslim.events import PRESETS, EventSSM, preset, recipe


def test_overrides_from_python_and_yaml(tmp_path):
    (path := tmp_path / "mine.yaml").write_text(
        "preset: ssc-small\nbase_lr: 1e-5\nsensor: [4, 3]\nwidth: 32\n"
    )
    chosen = EventSSM(preset=path, width=16).preset
    assert (chosen.base_lr, chosen.sensor, chosen.channels, chosen.width, chosen.layers) == (
        1e-5,
        (4, 3),
        24,
        16,
        6,
    )
    assert PRESETS["ssc-small"].width == 64
    assert preset(**chosen.to_dict()) == chosen


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dropuot": 0.1}, "no setting 'dropuot'. Did you mean dropout"),
        ({"width": 1.5}, "width=1.5 must be a whole number"),
        ({"conj_sym": "no"}, "true or false"),
        ({"pooling": "max"}, "one of avgpool"),
        ({"dropout": 1}, "below 1"),
        ({"states": 12}, "multiple of block"),
        ({"base_lr": float("nan")}, "a number"),
    ],
)
def test_wrong_settings_are_refused(changes, message):
    with pytest.raises(NetslimError, match=message):
        EventSSM(**changes)


@pytest.mark.parametrize("text", ["widht: 3", "- 1", "a: [", "preset: nope", "x: !!python/name:os.getcwd"])
def test_wrong_files_are_named(tmp_path, text):
    (path := tmp_path / "mine.yml").write_text(text)
    with pytest.raises(NetslimError, match=r"mine\.yml"):
        preset(path)


def test_the_optimiser_has_the_published_groups():
    model = EventSSM("ssc-small")
    slow, fast = model.training_defaults({"batch_size": 10, "accumulate": 2})["optimizer"](None).param_groups
    assert set(slow["params"]) == {p for layer in model.layers for p in (layer.eigenvalues, layer.B)}
    assert set(fast["params"]) == set(model.parameters()) - set(slow["params"])
    assert [slow["lr"], fast["lr"], slow["weight_decay"], fast["weight_decay"]] == pytest.approx(
        [1e-4, 5e-4, 0, 0.05]
    )
    assert model.training_defaults({"lr": 0.01})["optimizer"](None).param_groups[0]["lr"] == 0.01


def test_the_schedule_warms_up_and_follows_a_cosine():
    factors = [recipe.schedule(0.2, fraction) for fraction in (0, 0.1, 0.2, 0.6, 1)]
    assert factors == pytest.approx([0, 0.5, 1, 0.5, 0])
