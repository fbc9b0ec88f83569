"""How closely translated `keras.applications` models match Keras: live, from .keras and from .h5.

    python benchmarks/keras_import.py

Weights are random. Batch norms take their statistics from one batch, so that the signal reaches the output.
"""

import os
import tempfile
import time
from pathlib import Path

os.environ["KERAS_BACKEND"] = "torch"

import keras
import torch

import netslim

SIDE = 96


def built(name, images):
    model = getattr(keras.applications, name)(
        weights=None, input_shape=(SIDE, SIDE, 3), classifier_activation=None
    )
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
            layer.gamma.assign(torch.rand(layer.gamma.shape) / 2 + 0.25)
            layer.beta.assign(torch.rand(layer.beta.shape) - 0.25)
    model(images, training=True)
    return model


@torch.no_grad()
def main():
    keras.utils.set_random_seed(0)
    images = 255 * torch.rand(4, SIDE, SIDE, 3)
    print("| Model | Form | Largest logit | Largest difference | Seconds to load |\n|---|---|---|---|---|")
    for name in ("ResNet50", "MobileNetV2", "EfficientNetB0"):
        model = built(name, images)
        expected = model(images, training=False)
        with tempfile.TemporaryDirectory() as folder:
            for form in ("live", ".keras", ".h5"):
                source = model
                if form != "live":
                    model.save(source := Path(folder, f"model{form}"))
                start = time.process_time()
                loaded = netslim.load(source)
                seconds = time.process_time() - start
                difference = (loaded(images) - expected).abs().max()
                print(f"| {name} | {form} | {expected.abs().max():.2f} | {difference:.1e} | {seconds:.1f} |")


if __name__ == "__main__":
    main()
