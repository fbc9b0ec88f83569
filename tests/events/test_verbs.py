import copy
import json
import subprocess
import sys

import h5py
import numpy as np
import pytest
import safetensors.torch
import torch

import netslim
from netslim import NetslimError, events
from netslim.cli import main
from netslim.events import EventSSM, store
from netslim.training import Callback, predict

SMALL = {"channels": 20, "layers": 2, "stride": 4, "batch_size": 8, "base_lr": 2e-4}


def bursts(count, seed=0):
    """Two bursts 2 or 12 ms apart, twice. Only the timing tells the classes apart."""
    random = np.random.default_rng(seed)
    for label in np.arange(count) % 2:
        onsets = np.array([0, (2000, 12_000)[label], 30_000, (32_000, 42_000)[label], 60_000])
        times = np.sort(onsets[:, None] + random.integers(1000, size=(5, 16))).ravel()
        yield {"t": times, "x": random.integers(10, size=80) + np.repeat([0, 10, 0, 10, 0], 16)}, int(label)


@pytest.fixture(scope="module")
def data():
    return events.read(list(bursts(96)), channels=20)


@pytest.fixture(scope="module")
def trained(data):
    torch.manual_seed(0)
    model = EventSSM("tutorial", **SMALL)
    netslim.train(model, data, validation=0.2, device="cpu")
    return model


@pytest.fixture
def file(tmp_path):
    samples = list(bursts(24))
    with h5py.File(path := tmp_path / "spikes.h5", "w") as out:
        for name, key, scale, kind in (("times", "t", 1e-6, np.float32), ("units", "x", 1, np.uint16)):
            column = out.create_dataset(f"spikes/{name}", (len(samples),), h5py.vlen_dtype(kind))
            for index, (sample, _) in enumerate(samples):
                column[index] = (sample[key] * scale).astype(kind)
        out["labels"] = np.arange(len(samples)) % 4
    return str(path)


def test_training_learns_timing(trained):
    assert netslim.evaluate(trained, list(bursts(60, seed=1))).top1 >= 95


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_train_prune_and_stream_with_batch_norm(data, device):
    model = EventSSM("tutorial", **SMALL, norm="batch", cutmix=0.3, drop=0.1)
    assert netslim.train(model, data, epochs=8, device=device).device.startswith(device)
    assert netslim.evaluate(model, data).top1 >= 95
    small = netslim.prune(model.to(device), data, amount=0.25)
    assert torch.allclose(
        events.Stream(small).feed(next(bursts(1))[0]).cpu(), predict(small, data)[0], atol=1e-3
    )


def test_distillation_without_labels(trained, data):
    student = EventSSM("tutorial", **SMALL | {"layers": 1, "states": 8})
    netslim.distill(student, trained, data.unlabelled(), epochs=8, features=True, device="cpu")
    assert netslim.evaluate(student, data).top1 >= 90


def test_a_stopped_run_resumes_to_the_same_weights(data, tmp_path):
    class Stop(Callback):
        at = 0.7

        def before_step(self, model, fraction):
            if fraction > self.at:
                raise KeyboardInterrupt

    start = EventSSM("ssc-small", **SMALL, classes=2, width=16, states=16, slice_events=50)
    whole, broken, resumed = (copy.deepcopy(start) for _ in range(3))
    options = {"data": data.subset(range(24)), "epochs": 2, "device": "cpu"}
    steps = netslim.train(whole, **options).steps
    options |= {"checkpoint": tmp_path / "run.pt", "checkpoint_seconds": 1e-9, "callbacks": [Stop()]}
    assert netslim.train(broken, **options).interrupted
    Stop.at = 2
    netslim.train(resumed, **options)
    assert steps == 2 * 24 * 2 // 8  # two slices a sample
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_pruning_finds_redundant_states_exactly(small, batch):
    model, inputs = small(states=16, conj_sym=True), batch(*[400] * 8)
    with torch.no_grad():
        for layer in model.layers:  # the second half repeat the first, with their own read-out
            for parameter in (layer.eigenvalues, layer.log_step, layer.B):
                parameter[4:] = parameter[:4]
    pruned = netslim.prune(model, inputs, amount=0.5)
    assert [len(layer.B) for layer in (*pruned.layers, *model.layers)] == [4] * 4 + [8] * 4
    assert torch.allclose(pruned(**batch(300, seed=1)), model(**batch(300, seed=1)), atol=1e-2)


def test_pruning_without_data_removes_silent_states(small, batch):
    model = small()
    with torch.no_grad():
        model.layers[1].C[:, [1, 6]] = 0
    pruned = netslim.prune(model, amount={"layers.1": 0.25})
    assert [len(layer.B) for layer in pruned.layers] == [8, 6, 8, 8]
    assert torch.allclose(pruned(**batch(90)), model(**batch(90)), atol=1e-5)


def test_pruning_to_a_share_of_the_macs(trained, data):
    pruned = netslim.prune(trained, data, keep_macs=0.7, ignore="layers.0")
    before, after = (netslim.summary(model, data.example()) for model in (trained, pruned))
    assert 0.6 < after.macs / before.macs <= 0.7
    assert after.parameters == sum(parameter.numel() for parameter in pruned.parameters()) < before.parameters
    assert (after["layers.1"].shape, after["layers.0"].neurons) == ((20, 16), 16)
    assert netslim.evaluate(pruned, data).top1 >= 95
    assert (
        netslim.benchmark({"whole": trained, "pruned": pruned}, data.example(), seconds=0.01)["pruned"].ms > 0
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"amount": 0.5, "pattern": "2:4"}, "pattern= does not apply"),
        ({"amount": 1}, "out of range"),
        ({"keep_macs": 0.01}, "out of reach"),
        ({"amount": 0.5, "ignore": ["head"]}, "no layer 'head'"),
        ({}, "either amount"),
    ],
)
def test_wrong_pruning_is_refused(small, options, message):
    with pytest.raises(NetslimError, match=message):
        netslim.prune(small(), **options)


def test_verbs_that_cannot_apply_say_so(trained, data, tmp_path):
    for verb, arguments in (
        (netslim.export, [data.example(), tmp_path / "m.onnx"]),
        (netslim.simplify, [data.example()]),
        (netslim.sweep, [data]),
        (netslim.compress, [data]),
    ):
        with pytest.raises(NetslimError, match="Use prune or distill"):
            verb(trained, *arguments)


def test_a_pruned_model_saves_and_loads(small, batch, tmp_path):
    model = netslim.prune(small(norm="batch", expansion=2, gaps="after", classes=[4, 2, 7]), amount=0.3)
    path, state = model.save(tmp_path / "m.safetensors"), torch.get_rng_state()
    loaded = netslim.load(path)
    assert torch.equal(state, torch.get_rng_state())
    assert (loaded.preset, loaded.preprocessing, loaded.training) == (
        model.preset,
        model.preprocessing,
        False,
    )
    assert torch.equal(loaded(**batch(70)), model(**batch(70)))
    with pytest.raises(NetslimError, match="fix width"):
        netslim.load(path, width=32)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "Upgrade netslim"), ({"preset": {"width": 10**9}}, "damaged"), (None, "damaged")],
)
def test_newer_and_damaged_files_are_refused(small, tmp_path, change, message):
    model = small()
    path = model.save(tmp_path / "m.safetensors")
    if change:
        record = {"version": 1, "preset": model.preset.to_dict(), "preprocessing": {}} | change
        safetensors.torch.save_file(model.state_dict(), path, {store.KEY: json.dumps(record)})
    else:
        path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(NetslimError, match=message):
        netslim.load(path)


def test_plots_show_the_model_and_the_sample(trained, data, tmp_path):
    layer = trained.layers[1]
    rates = (torch.view_as_complex(layer.eigenvalues) * layer.log_step.exp()).detach().numpy()
    panel = events.plot_eigenvalues({"a": trained, "b": trained}, tmp_path / "e.png").axes[1]
    assert panel.lines[2].get_xydata() @ [1, 1j] == pytest.approx(np.exp(rates))
    assert (tmp_path / "e.png").read_bytes().startswith(b"\x89PNG")
    assert sum(bar.get_height() for bar in events.plot_time_scales(trained).axes[0].patches) == 32
    assert len(events.plot_raster(data, 3).axes[0].lines[0].get_xdata()) == 80
    camera = events.read({"t": [1, 2, 3], "x": [0, 3, 3], "y": [1, 0, 0], "p": [0, 1, 0]}, sensor=(4, 2))
    assert events.plot_raster(camera).axes[1].images[0].get_array().tolist() == [[0, 0, 0, 2], [1, 0, 0, 0]]


def test_the_command_line(file, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        assert main([*line.replace("DATA", file).split(), "--json"]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    (tmp_path / "mine.yaml").write_text("preset: tutorial\nlayers: 2\nstride: 4\nepochs: 1\n")
    path = run("train event-ssm:mine.yaml --data DATA classes=3,1 base_lr=1e-4 --validation 0.2")["path"]
    preset = netslim.load(path).preset
    assert (preset.classes, preset.layers, preset.base_lr) == (2, 2, 1e-4)
    assert run(f"evaluate {path} --data DATA")["samples"] == 12
    run(f"prune {path} --data DATA --amount 0.5 --out small.safetensors")
    run(f"distill small.safetensors {path} --data DATA --out taught.safetensors")
    assert run("summary taught.safetensors")["parameters"] < run(f"load {path}")["parameters"]
    assert len(run(f"benchmark {path} small.safetensors --seconds 0.01")["timings"]) == 2
    assert "Did you mean dropout" in run("train event-ssm preset=tutorial --data DATA dropuot=0", 1)
    assert ".safetensors" in run("train event-ssm:tutorial --data DATA --out m.pt2", 1)
    assert "no graph" in run(f"export {path}", 1)


def test_two_ranks_match_one_process(file, tmp_path):
    words = (
        f"train event-ssm:tutorial --data {file} layers=2 stride=4 dropout=0 --epochs 2 --device cpu".split()
    )
    assert main([*words, "--out", str(tmp_path / "one.safetensors")]) == 0
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launch += ["--nproc-per-node=2", "-m", "netslim", *words, "--out", str(tmp_path / "two.safetensors")]
    done = subprocess.run(launch, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stderr
    one, two = (netslim.load(tmp_path / f"{name}.safetensors").state_dict() for name in ("one", "two"))
    torch.testing.assert_close(one, two, atol=1e-4, rtol=1e-3)
