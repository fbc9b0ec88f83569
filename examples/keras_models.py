"""Build and train the networks of experiments 3 to 5 with Keras itself, and save them for their --model.

    python examples/keras_models.py teacher --out nets
    python examples/3_distill_int8.py --model nets/teacher.keras

It needs `pip install keras`, and runs on any of its back ends.
"""

import os

from common import main

os.environ.setdefault("KERAS_BACKEND", "torch")
import keras
from keras import layers


def fit(run, name, dataset, epochs, rate, body):
    """The model takes pixels from 0 to 255, channels last. netslim finds that out from its Rescaling."""
    data = run.source(dataset, None)
    data = data.split(0.1)[0] if dataset == "fashion-mnist" else data  # the experiments validate on the rest
    images, labels = data.head(len(data))
    images = (255 * images.movedim(1, -1)).round().numpy()
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(images.shape[1:]), *body(), layers.Dense(10, "softmax")])
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(images, labels.numpy(), batch_size=64, epochs=run.epochs(epochs), verbose=2)
    model.save(run.out / f"{name}.keras")


def stage(filters, size):
    return [layers.Conv2D(filters, size, activation="relu"), layers.MaxPooling2D()]


def teacher(run):
    def body():
        features = [layers.Rescaling(1 / 255), *stage(16, 5), *stage(32, 5), layers.Dropout(0.2)]
        return [*features, layers.Flatten(), layers.Dense(128, "relu")]

    fit(run, "teacher", "fashion-mnist", 10, 1e-3, body)


def small(run):
    def body():
        return [layers.Rescaling(1 / 255), *stage(12, 3), layers.Flatten(), layers.Dense(128, "relu")]

    fit(run, "small", "fashion-mnist", 4, 1e-3, body)


def resnet(run):
    def norm():
        return layers.BatchNormalization(momentum=0.9)

    def backbone():
        if run.quick:  # no download
            return [*stage(16, 3), *stage(32, 3)]
        return [layers.Resizing(64, 64), keras.applications.ResNet50V2(False, input_shape=(64, 64, 3))]

    def body():
        head = [norm(), layers.Dense(128, "relu"), layers.Dropout(0.5), norm(), layers.Dense(64, "relu")]
        return [
            layers.Rescaling(1 / 127.5, -1),
            *backbone(),
            layers.Flatten(),
            *head,
            layers.Dropout(0.5),
            norm(),
        ]

    fit(run, "resnet", "cifar10", 1, 3e-3 if run.quick else 2e-4, body)


if __name__ == "__main__":
    main(__doc__, [teacher, small, resnet])
