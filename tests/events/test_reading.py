import gzip

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from netslim import NetslimError
from netslim.data import as_source, events_source
from netslim.data.events import sliced
from netslim.data.events_source import unpack
from netslim.events import EventSSM, read

SECONDS = [[0.25, 0.5, 0.9995], [0.0], [0.75, 0.125, 0.125], [1.25, 1.5]]
UNITS = [[3, 699, 0], [5], [1, 2, 3], [7, 7]]


def write_h5(path, seconds=SECONDS, units=UNITS, dtype=np.float16):
    with h5py.File(path, "w") as file:
        for name, rows, kind in (("times", seconds, dtype), ("units", units, np.uint16)):
            column = file.create_dataset(f"spikes/{name}", (len(rows),), h5py.vlen_dtype(kind))
            for index, row in enumerate(rows):
                column[index] = np.array(row, kind)
        file["labels"] = np.arange(len(seconds), dtype=np.uint16) % 3
        file["extra/keys"] = [b"zero", b"one", b"two"]
    return path


def samples(source):
    return [(e.times.tolist(), e.channels.tolist()) for e in unpack(source.head(len(source)).inputs)]


def table(**columns):
    return np.rec.fromarrays([np.asarray(column) for column in columns.values()], names=list(columns)).view(
        np.ndarray
    )


@pytest.mark.parametrize("zipped", [False, True])
def test_h5_with_float16_seconds_and_unsorted_times(tmp_path, zipped):
    path = write_h5(tmp_path / "shd_train.h5")
    if zipped:
        path.with_suffix(".h5.gz").write_bytes(gzip.compress(path.read_bytes()))
        path = path.with_suffix(".h5.gz")
    source = read(path)
    assert samples(source) == [
        ([250_000, 500_000, 999_512], [3, 699, 0]),
        ([0], [5]),
        ([125_000, 125_000, 750_000], [2, 3, 1]),
        ([1_250_000, 1_500_000], [7, 7]),
    ]
    assert (source.labels.tolist(), source.classes) == ([0, 1, 2, 0], ["zero", "one", "two"])


def test_a_folder_is_split_and_classes_are_chosen(tmp_path):
    write_h5(tmp_path / "shd_train.h5")
    write_h5(tmp_path / "shd_test.h5", SECONDS[:2], UNITS[:2])
    assert (len(read(tmp_path)), len(read(tmp_path, split="test")), len(read(f"{tmp_path}:test"))) == (
        4,
        2,
        2,
    )
    chosen = read(tmp_path, classes=["two", 0])
    assert (chosen.classes, chosen.labels.tolist()) == (["two", "zero"], [1, 0, 1])
    assert chosen.take([1, 2]).labels.tolist() == [0, 1]
    assert sorted(each for part in chosen.split(0.3) for each in samples(part)) == sorted(samples(chosen))
    with pytest.raises(NetslimError, match="Cannot choose the classes"):
        read(tmp_path, classes=[0, 7])


def test_a_model_reads_the_classes_that_it_learned(tmp_path):
    path = write_h5(tmp_path / "a.h5")
    model = EventSSM("tutorial", data=read(path, classes=[2, 1]))
    assert as_source(path, model=model).head(9).labels.tolist() == [1, 0]
    with pytest.raises(NetslimError, match="learned the classes"):
        as_source(read(path, classes=[1, 2]), model=model)
    with pytest.raises(NetslimError, match="has channels=700, and the model sensor"):
        as_source(path, model=EventSSM("nmnist"))


@pytest.mark.parametrize(
    ("seconds", "units", "message"),
    [
        ([0.1, 0.2], [1, 700], "has channel 700 at event 1"),
        ([0.1, np.nan], [1, 2], "has the time nan at event 1"),
        ([np.inf], [1], "has the time inf"),
        ([], [], "has no events"),
        ([0.1, 0.2], [1], "is not a list of events"),
    ],
)
def test_faulty_samples_are_named(tmp_path, seconds, units, message):
    path = write_h5(tmp_path / "a.h5", [*SECONDS, seconds], [*UNITS, units])
    with pytest.raises(NetslimError, match=f"Sample 4 of .*a.h5 {message}"):
        read(path)


@pytest.mark.parametrize("name", ["a.h5", "a.h5.gz"])
def test_damaged_files_are_refused(tmp_path, name):
    whole = write_h5(tmp_path / "whole.h5").read_bytes()
    whole = gzip.compress(whole) if name.endswith(".gz") else whole
    for size in (0, 20, len(whole) // 2):
        (tmp_path / name).write_bytes(whole[:size])
        with pytest.raises(NetslimError, match="damaged"):
            read(tmp_path / name)


def nmnist_bytes(*events):
    return b"".join(bytes([x, y]) + (p << 23 | t).to_bytes(3, "big") for x, y, p, t in events)


def test_nmnist_in_class_folders_and_in_lists(tmp_path):
    recording = nmnist_bytes((1, 2, 0, 70), (33, 0, 1, 300_000))
    expected = [([70, 300_000], [1 + 2 * 34, 33 + 34 * 34])]
    for name in ("published/Train/7/00001.bin", "published/Test/3/00001.bin", "listed/12.bs2"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(recording)
    (tmp_path / "listed/train1K.txt").write_text("#sample #class\n12\t4\n")
    for place, label in (("published", 7), ("published:test", 3), ("listed", 4)):
        source = read(tmp_path / place)
        assert (samples(source), source.labels.tolist()) == (expected, [label])
    assert samples(read(tmp_path / "listed/12.bs2")) == expected
    with pytest.raises(NetslimError, match=r"sensor=\[34, 34\], and the model sensor=\[128, 128\]"):
        as_source(tmp_path / "listed", model=EventSSM("tutorial", sensor=(128, 128)))
    (tmp_path / "listed/12.bs2").write_bytes(recording[:-1])
    with pytest.raises(NetslimError, match=r"12\.bs2\) cannot be read"):
        read(tmp_path / "listed")


def test_dvs_gesture_as_tonic_stores_it(tmp_path):
    (folder := tmp_path / "ibmGestureTrain/user01_led").mkdir(parents=True)
    np.save(folder / "10.npy", np.array([[127, 1, 1, 0.5], [0, 0, 0, 2.0]]))
    source = read(tmp_path)
    assert (samples(source), source.labels.tolist()) == ([([500, 2000], [127 + 128 + 128 * 128, 0])], [10])


def test_every_pixel_has_its_own_channel():
    p, y, x = np.indices((2, 200, 256), np.uint8).reshape(3, -1)  # narrow types, as cameras use
    (events,) = unpack(
        read(table(x=x, y=y, p=p.astype(bool), t=np.arange(len(x))), sensor=(256, 200)).example()
    )
    assert sorted(events.channels.tolist()) == list(range(2 * 200 * 256))


class TonicLike:
    """Tonic's interface: structured arrays, a sensor size, and perhaps a transform."""

    classes = np.array([b"left", b"right"])

    def __init__(self, sensor_size, count=6, transform=None):
        self.sensor_size, self.count, self.transform, self.reads = sensor_size, count, transform, 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.reads += 1
        rows = {"y": [1, 0]} if self.sensor_size[1] > 1 else {}
        return table(t=[5, 9 + index], x=[2, 3], p=[1, 1], **rows), np.int64(index % 2)


def test_tonic_data_sets():
    sound, camera = (
        read(TonicLike((700, 1, 1))),
        read(Subset(TonicLike((4, 3, 2)), [3, 4]), classes=["right"]),
    )
    assert samples(sound)[1] == ([5, 10], [2, 3])
    assert sound.head(3).labels.tolist() == [0, 1, 0]
    assert (samples(camera), camera.classes) == ([([5, 12], [2 + 4 + 12, 3 + 12])], ["right"])
    assert sound.repeatable
    assert not read(TonicLike((700, 1, 1), transform=print)).repeatable


def test_samples_are_read_on_demand_and_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr("netslim.data.events._CHECKED_EVENTS", 10)
    monkeypatch.setattr(events_source, "CACHE_BYTES", 24 * 20)
    source = read(dataset := TonicLike((700, 1, 1), count=75_000))
    assert dataset.reads < 20
    source.head(50)
    dataset.reads = 0
    source.head(50)
    assert dataset.reads == 30


def test_arrays_with_labels_in_any_usual_form():
    arrays = [table(t=[0, 4], x=[1, 2]), {"time": np.array([1.0, 3.0]), "channel": np.array([0, 1])}]
    pairs = list(zip(arrays, ["b", "a"], strict=True))
    for source in (read(arrays, [1, 0]), read((arrays, torch.tensor([[1], [0]]))), read(pairs)):
        assert (samples(source), source.head(2).labels.tolist()) == (
            [([0, 4], [1, 2]), ([1, 3], [0, 1])],
            [1, 0],
        )
    assert samples(read(table(t=[0.5], x=[1]), time_unit="ms")) == [([500], [1])]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (table(t=[0.5], x=[1]), {}, "time_unit"),
        (table(t=[0], x=[1], y=[1], p=[0]), {}, "sensor="),
        (table(t=[0], x=[4], y=[0], p=[0]), {"sensor": (4, 4)}, "Sample 0 of the data has x 4"),
        (table(t=[0], x=[-1]), {}, "channel -1"),
        ([table(t=[0], x=[1])], {"labels": [0, 1]}, "1 samples and 2 labels"),
        ([], {}, "no samples"),
        (torch.zeros(3, 4), {}, "not event data"),
        (np.zeros((3, 4)), {}, "not a list of events"),
        ("nowhere.h5", {}, "no data at"),
    ],
)
def test_unclear_or_wrong_arrays_are_refused(data, options, message):
    with pytest.raises(NetslimError, match=message):
        read(data, **options)


def test_slices_overlap_by_half():
    source = sliced(read([table(t=np.arange(n) * 2, x=np.arange(n)) for n in (9, 3)], [4, 5]), 4)
    assert [channels for _, channels in samples(source)] == [
        [0, 1, 2, 3],
        [2, 3, 4, 5],
        [4, 5, 6, 7],
        [0, 1, 2],
    ]
    assert samples(source)[2][0] == [0, 2, 4, 6]
    assert source.head(4).labels.tolist() == [4, 4, 4, 5]
