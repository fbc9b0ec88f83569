"""`netslim demo`: the whole job on a bundled sample of Fashion-MNIST, written as a user would write it."""

import netslim
from netslim.display import Record, say
from netslim.files import PathLike


def demo(out: PathLike = "netslim-demo", seconds: float = 70) -> Record:
    """Both steps follow the clock, so a slower machine gets a worse result and not a longer wait."""
    data = "fashion-mnist-sample"
    say("Training a LeNet on 7,000 images of Fashion-MNIST (Zalando, MIT licence)")
    model = netslim.load("lenet5-caffe")
    netslim.train(model, data, seconds=seconds / 5, device="cpu")
    say("Searching for the fastest file that loses at most 2 points")
    minutes = 0.8 * seconds / 60
    result = netslim.compress(
        model, data, validation=data, max_drop=2, minutes=minutes, batch_size=64, out=out, device="cpu"
    )
    before, after = (netslim.evaluate(each, data).top1 for each in (model, result.path))
    say(f"On 2,000 test images that chose nothing: {before:.2f}% before, {after:.2f}% after")
    return result
