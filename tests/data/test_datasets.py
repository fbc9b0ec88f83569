"""Data sets, loaders and streams."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

from netslim import NetslimError
from netslim.data import as_source, check

INPUTS = torch.randn(20, 5, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(20) % 3
MODEL = nn.Linear(5, 3)


# Python 3.14 no longer forks by default, and other workers could not import this file.
WORKER = {"num_workers": 1, "multiprocessing_context": "fork"}


class Rows(data.Dataset):
    def __init__(self, make=lambda x, y: (x, int(y))):
        self.make, self.reads = make, 0

    def __len__(self):
        return 20

    def __getitem__(self, index):
        self.reads += 1
        return self.make(INPUTS[index], LABELS[index])


class Flow(data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items())


def pairs():
    return zip(INPUTS, LABELS, strict=True)


def chunks():
    return zip(INPUTS.split(6), LABELS.split(6), strict=True)


def joined(batches):
    return [torch.cat(part) for part in zip(*batches, strict=True)]


FORMS = {
    "dataset": Rows,
    "arrays": lambda: Rows(lambda x, y: (x.double().numpy(), y.numpy())),
    "dicts": lambda: Rows(lambda x, y: {"features": x, "label": y, "id": "a"}),
    "extra": lambda: Rows(lambda x, y: (x, y, "file name")),
    "names": lambda: Rows(lambda x, y: (x, "abc"[y])),
    "one-hot": lambda: Rows(lambda x, y: (x, torch.eye(3)[y])),
    "tensors": lambda: data.TensorDataset(INPUTS, LABELS),
    "subset": lambda: data.Subset(data.ConcatDataset([Rows(), Rows()]), range(20, 40)),
    "loader": lambda: data.DataLoader(Rows(), batch_size=7, shuffle=True, drop_last=True),
    "workers": lambda: data.DataLoader(Rows(), **WORKER),
    "stream": lambda: Flow(pairs),
    "stream loader": lambda: data.DataLoader(Flow(pairs), batch_size=7),
    "stream workers": lambda: data.DataLoader(Flow(pairs), batch_size=7, **WORKER),
    "stream of batches": lambda: data.DataLoader(Flow(chunks), batch_size=None),
    "generator": chunks,
    "list of batches": lambda: list(chunks()),
    "list of samples": lambda: list(pairs()),
    "one batch": lambda: [INPUTS, LABELS],
    "splits": lambda: {"test": None, "train": Rows()},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_batches(form):
    given, state = FORMS[form](), torch.get_rng_state()
    source = as_source(given, model=MODEL)
    check(MODEL, source)
    assert torch.equal(torch.get_rng_state(), state)
    batches = list(source.batches(8))
    assert [len(batch.labels) for batch in batches] == [8, 8, 4] and len(source) == 20
    inputs, labels = joined(batches)
    assert torch.equal(inputs, INPUTS) and torch.equal(labels, LABELS) and source.labelled
    assert torch.equal(source.take([9, 2, 9]).inputs, INPUTS[[9, 2, 9]])


def test_a_samplers_subset_is_kept():
    for options in ({"sampler": data.SubsetRandomSampler([8, 3, 5])}, {"batch_sampler": [[8], [3, 5]]}):
        source = as_source(data.DataLoader(Rows(), **options))
        assert torch.equal(joined(source.batches(2))[0], INPUTS[[3, 5, 8]])


def test_a_loaders_collate_function_is_used():
    rows = [torch.arange(1, length + 1) for length in (2, 4, 3)]
    loader = data.DataLoader(rows, collate_fn=lambda part: pad_sequence(part, batch_first=True))
    assert as_source(loader).take([0, 2]).inputs.tolist() == [[1, 2, 0], [1, 2, 3]]
    with pytest.raises(NetslimError, match="collate_fn"):
        as_source(rows)


def test_tokenised_rows_are_padded_and_masked():
    rows = [
        {"input_ids": [7] * size, "attention_mask": [1] * size, "label": 1, "text": "a"} for size in (1, 3)
    ]
    inputs, labels = as_source(rows).head(2)
    assert inputs["attention_mask"].tolist() == [[1, 0, 0], [1, 1, 1]] and labels.tolist() == [1, 1]


def test_rows_of_images_with_named_classes():
    class Table(list):  # as Hugging Face's data sets describe themselves
        features = {"image": None, "label": SimpleNamespace(names=["dog", "cat"])}  # noqa: RUF012

    model = nn.Sequential(nn.Conv2d(3, 2, 4), nn.Flatten())
    model.preprocessing = {"classes": ["cat", "dog"]}
    rows = Table({"image": Image.new(mode, (4, 4), "white"), "label": 0} for mode in ("L", "RGB"))
    inputs, labels = as_source(rows, model=model).head(2)
    assert torch.allclose(inputs, torch.ones(2, 3, 4, 4)) and labels.tolist() == [1, 1]


def test_a_stream_splits_without_overlap_unless_it_shuffles():
    rest, held = as_source(Flow(pairs)).split(0.25)
    seen = [joined(part.batches(4, torch.randperm(len(part))))[0][:, 0].tolist() for part in (rest, held)]
    assert len(seen[1]) == 5 and sorted(seen[0] + seen[1]) == sorted(INPUTS[:, 0].tolist())
    with pytest.raises(NetslimError, match="validation="):
        as_source(Flow(lambda: INPUTS[torch.randperm(20)])).split(0.25)


def test_a_data_set_over_one_array_is_converted_once_unless_it_augments():
    for noise, again in ((lambda: 0, 0), (np.random.rand, 20)):
        rows = Rows(lambda x, y, noise=noise: (x + noise(), y))
        rows.data = INPUTS
        source = as_source(rows)
        list(source.batches(8))
        rows.reads = 0
        assert torch.equal(joined(source.batches(8))[1], LABELS)
        assert rows.reads == again and source.repeatable == (not again)


def test_faults_after_the_first_samples_are_found():
    late = [*pairs(), (INPUTS[0], torch.tensor(3))]
    with pytest.raises(NetslimError, match="label 3"):
        check(MODEL, as_source(late, model=MODEL))
    with pytest.raises(NetslimError, match="NaN"):
        check(MODEL, as_source([*pairs(), (INPUTS[0] * torch.nan, LABELS[0])], model=MODEL))
    with pytest.raises(NetslimError, match="ZeroDivisionError"):
        as_source(Rows(lambda x, y: 1 / 0))
    with pytest.raises(NetslimError, match="no samples"):
        as_source(Flow(list))


def test_a_sampler_that_balances_classes_keeps_drawing():
    sampler = data.WeightedRandomSampler((LABELS == 2).float(), 20)
    source = as_source(data.DataLoader(Rows(), batch_size=4, sampler=sampler))
    first, second = joined(source.batches(8)), joined(source.batches(8))
    assert first[1].tolist() == [2] * 20 and not torch.equal(first[0], second[0])


def test_masks_keep_their_classes_and_boxes_are_no_labels():
    mask = Image.new("P", (4, 4), 7)
    assert as_source([(torch.ones(3, 4, 4), mask)] * 3).head(2).labels.tolist() == [[[7] * 4] * 4] * 2
    assert not as_source([(torch.ones(3, 4, 4), {"boxes": torch.ones(n, 4)}) for n in range(3)]).labelled
    assert as_source([(torch.ones(3, 4, 4), torch.rand(3))] * 5).head(9).labels.shape == (5, 3)


def test_a_wrapped_model_keeps_its_preprocessing():
    model = nn.Conv2d(1, 2, 1)
    model.preprocessing = {"mean": [1.0]}
    assert as_source(np.zeros((2, 4, 4), "u1"), model=nn.DataParallel(model)).example().mean() == -1
