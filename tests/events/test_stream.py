import pickle

import numpy as np
import pytest
import torch

from netslim import NetslimError
from netslim.data.events_source import pack, unpack
from netslim.events import Stream


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"gaps": "after", "pooling": "timepool", "head": "timepool", "expansion": 2},
        {"discretization": "zoh", "norm": "batch", "conj_sym": True, "channels": 500},
        {"discretization": "dirac", "prenorm": False, "pooling": "last", "head": "last", "width": 6},
    ],
)
def test_every_prefix_gives_the_whole_sample_result(small, batch, settings):
    model, (events,) = small(**settings), unpack(batch(9000))
    stream, done = Stream(model), 0
    for size in (1, 1, 0, 6, 1, 1, 30, 7, 1, 8952):
        logits = stream.feed(*events.at(slice(done, done + size)))
        done += size
        assert torch.allclose(logits, model(**pack([events.at(slice(done))]))[0], atol=2e-4)
    assert (stream.events, stream.prediction) == (9000, int(logits.argmax()))


def test_memory_is_constant_and_reset_starts_again(small, batch):
    model, (events,) = small().train(), unpack(batch(1800))
    stream, sizes = Stream(model), set()
    for first in range(0, 1800, 90):
        last = stream.feed(*events.at(slice(first, first + 90)))
        sizes.add(
            len(pickle.dumps({key: value for key, value in vars(stream).items() if key != "model"})) // 200
        )
    assert max(sizes) - min(sizes) <= 1
    assert model.training
    with pytest.raises(NetslimError, match="before the stream's last event"):
        stream.feed(0, 3)
    with pytest.raises(NetslimError, match="channel 12"):
        stream.feed(events.times[-1], 12)
    assert torch.equal(stream.logits, last)
    stream.reset()
    assert not stream.logits.any()
    assert torch.allclose(stream.feed(np.rec.fromarrays(events, names="t,x")), last, atol=1e-4)
