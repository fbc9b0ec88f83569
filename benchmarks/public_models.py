"""Does each kind of public model go through `prune`, `export` and `compress`, or get a useful error?

python benchmarks/public_models.py DATA [--verbs prune export compress] [--minutes 0.3] [NAME ...]

DATA holds photos/ and sst2/. Inputs are small and few, so this shows what works and not what it gains.
"""

import argparse
import csv
import tempfile
import time
import traceback
from pathlib import Path

import torch

import netslim
from netslim.graph.cost import count_parameters
from netslim.models import example_for


def photos(data, count=96):
    return sorted((data / "photos").rglob("*.jpg"))[:count]


def sentences(data, count=192):
    with (data / "sst2" / "dev.tsv").open(encoding="utf-8") as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        return sorted((row["sentence"] for row in rows), key=len)[:count]


def pairs(data):
    return [("what is the film like ?", sentence) for sentence in sentences(data)]


def tones(count, samples):
    """Stands in for speech: rising tones in noise, at 16 kHz."""
    seconds = torch.arange(samples) / 16_000
    pitch = 100 + 300 * torch.rand(count, 1)
    return torch.sin(6.283 * pitch * seconds * (1 + seconds)) + 0.3 * torch.randn(count, samples)


def from_torchvision(name, size, **arguments):
    model = netslim.load(
        f"torchvision.models.{name}", size=size, divisor=255, weights_backbone=None, **arguments
    )
    with torch.no_grad():  # with new batch norms, the signal dies out before the last layer
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = None
        model.backbone.train()(torch.rand(8, 3, size, size))
    return model.eval()


def whisper(data):
    model = netslim.load("hf:openai/whisper-tiny")
    start = torch.tensor([50258, 50259, 50359, 50363]).expand(24, -1)
    return model, {"input_features": torch.randn(24, 80, 3000) / 4, "decoder_input_ids": start}


MODELS = {
    "mobilenet": lambda data: (
        netslim.load("timm:mobilenetv3_small_100.lamb_in1k", size=128),
        photos(data, 400),
    ),
    "detr": lambda data: (netslim.load("hf:facebook/detr-resnet-50", size=96), photos(data)),
    "ssdlite": lambda data: (
        from_torchvision("detection:ssdlite320_mobilenet_v3_large", 96, num_classes=3),
        photos(data, 24),
    ),
    "lraspp": lambda data: (from_torchvision("segmentation:lraspp_mobilenet_v3_large", 64), photos(data)),
    "wav2vec2": lambda data: (netslim.load("hf:facebook/wav2vec2-base-960h"), tones(48, 4000)),
    "whisper": whisper,
    "embedder": lambda data: (netslim.load("hf:sentence-transformers/all-MiniLM-L6-v2"), sentences(data)),
    "reranker": lambda data: (netslim.load("hf:cross-encoder/ms-marco-MiniLM-L6-v2"), pairs(data)),
    "answerer": lambda data: (
        netslim.load("hf:distilbert/distilbert-base-cased-distilled-squad"),
        pairs(data),
    ),
    "t5": lambda data: (netslim.load("hf:google-t5/t5-small"), sentences(data, 48)),
}


def prune(model, data, folder, options):
    criterion = "repair" if count_parameters(model) < 25e6 else "l1"  # repairing the others takes minutes
    small = netslim.prune(model, data, 0.25, criterion=criterion, samples=options.samples, progress=False)
    return f"{count_parameters(small) / count_parameters(model):.0%} of the parameters stay, by {criterion}"


def export(model, data, folder, options):
    path = netslim.export(model, example_for(model, data), folder / "m.onnx", progress=False)
    return repr(netslim.load(path))


def compress(model, data, folder, options):
    result = netslim.compress(model, data, max_drop=10, minutes=options.minutes, out=folder, progress=False)
    return (
        f"{result.speedup:.2f}x in {result.after.precision}, for {result.after.drop:.1f} of {result.metric}"
    )


VERBS = {verb.__name__: verb for verb in (prune, export, compress)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--verbs", nargs="+", default=list(VERBS), choices=VERBS)
    parser.add_argument("--minutes", type=float, default=0.3)
    parser.add_argument("--samples", type=int, default=8)
    options = parser.parse_args()
    for name in options.names:
        torch.manual_seed(0)
        model, data = MODELS[name](options.data)
        for verb in options.verbs:
            began = time.process_time()
            with tempfile.TemporaryDirectory() as folder:
                try:
                    outcome = VERBS[verb](model, data, Path(folder), options)
                except netslim.NetslimError as error:
                    outcome = f"refused: {error}"
                except Exception:
                    outcome = f"CRASHED: {traceback.format_exc(-6)}"
            print(f"{name} {verb} ({time.process_time() - began:.0f} s): {outcome}")


if __name__ == "__main__":
    main()
