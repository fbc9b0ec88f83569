"""`netslim demo`: the whole job on a bundled sample of Fashion-MNIST, written as a user would write it."""

from importlib import resources

import netslim
from netslim.display import Record, say
from netslim.files import PathLike


def demo(out: PathLike = "netslim-demo", epochs: int = 10, minutes: float = 0.7) -> Record:
    data = str(resources.files("netslim.data") / "samples" / "fashion-mnist.npz")
    say("Training a small CNN on 7,000 images of Fashion-MNIST (Zalando, MIT licence)")
    model = netslim.load("fashion-teacher")
    netslim.train(model, data, epochs=epochs, device="cpu")
    say("Compressing it")
    result = netslim.compress(
        model, data, validation=data, max_drop=2, minutes=minutes, batch_size=64, out=out
    )
    before, after = (netslim.evaluate(each, data).top1 for each in (model, result.path))
    say(f"On 2,000 test images that chose nothing: {before:.2f}% before, {after:.2f}% after")
    return result
