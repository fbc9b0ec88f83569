"""Small reference networks by name. Each carries the preprocessing that its usual weights expect."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn import functional

from netslim.data import Preprocessing
from netslim.errors import NetslimError, require

_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def _images(channels: int, side: int, mean: list[float], std: list[float]) -> Preprocessing:
    shape = {"channels": channels, "size": [side, side], "layout": "NCHW"}
    return {**shape, "divisor": 255, "mean": list(mean), "std": list(std)}


def _sequence(preprocessing: Preprocessing, **layers: nn.Module) -> nn.Sequential:
    model = nn.Sequential(OrderedDict(layers))
    model.preprocessing = preprocessing  # type: ignore[assignment]
    return model


def _stage(index: int, convolution: nn.Conv2d) -> dict[str, nn.Module]:
    # Pooling before ReLU is the same function as after it, on a quarter of the values.
    return {f"conv{index}": convolution, f"pool{index}": nn.MaxPool2d(2), f"relu{index}": nn.ReLU()}


def _dense(*widths: int) -> dict[str, nn.Module]:
    layers: dict[str, nn.Module] = {"flatten": nn.Flatten()}
    for index in range(1, len(widths)):
        layers[f"fc{index}"] = nn.Linear(widths[index - 1], widths[index])
        if index < len(widths) - 1:
            layers[f"fc{index}_relu"] = nn.ReLU()
    return layers


def lenet5(classes: int = 10) -> nn.Module:
    """LeCun et al. 1998, with ReLU and max pooling."""
    stages = _stage(1, nn.Conv2d(1, 6, 5, padding=2)) | _stage(2, nn.Conv2d(6, 16, 5))
    return _sequence(_images(1, 28, [0.5], [0.5]), **stages, **_dense(400, 120, 84, classes))


def lenet5_caffe(classes: int = 10) -> nn.Module:
    """The wider LeNet of Caffe's MNIST example, which the pruning literature uses."""
    stages = _stage(1, nn.Conv2d(1, 20, 5)) | _stage(2, nn.Conv2d(20, 50, 5))
    return _sequence(_images(1, 28, [0.1307], [0.3081]), **stages, **_dense(800, 500, classes))


def fashion_teacher(classes: int = 10) -> nn.Module:
    stages = _stage(1, nn.Conv2d(1, 16, 5)) | _stage(2, nn.Conv2d(16, 32, 5))
    head = _dense(512, 128, classes)
    return _sequence(_images(1, 28, [0.0], [1.0]), **stages, dropout=nn.Dropout(0.2), **head)


def fashion_student(classes: int = 10) -> nn.Module:
    return _sequence(_images(1, 28, [0.0], [1.0]), **_dense(784, 48, classes))


def fashion_small(classes: int = 10) -> nn.Module:
    stage = _stage(1, nn.Conv2d(1, 12, 3))
    return _sequence(
        _images(1, 28, [0.0], [1.0]), **stage, **_dense(2028, 128, classes), softmax=nn.Softmax(1)
    )


def resnet50_cifar(classes: int = 10, upscale: int = 64, pretrained: bool = True) -> nn.Module:
    """An ImageNet ResNet-50 under a new head. It takes 32 x 32 images and scales them to `upscale` itself."""
    timm = require("timm", "hub")
    return _sequence(
        _images(3, 32, **_IMAGENET),
        upscale=nn.Identity() if upscale == 32 else nn.Upsample((upscale, upscale), mode="bilinear"),
        backbone=timm.create_model("resnet50.a1_in1k", pretrained=pretrained, num_classes=0),
        flatten=nn.Flatten(),
        bn1=nn.BatchNorm1d(2048),
        fc1=nn.Linear(2048, 128),
        relu1=nn.ReLU(),
        dropout1=nn.Dropout(0.5),
        bn2=nn.BatchNorm1d(128),
        fc2=nn.Linear(128, 64),
        relu2=nn.ReLU(),
        dropout2=nn.Dropout(0.5),
        bn3=nn.BatchNorm1d(64),
        fc3=nn.Linear(64, classes),
        softmax=nn.Softmax(1),
    )


class Block(nn.Module):
    """Two 3 x 3 convolutions. Where the width doubles, the shortcut subsamples and pads with zeros."""

    def __init__(self, incoming: int, width: int) -> None:
        super().__init__()
        self.added = (width - incoming) // 2
        self.conv1 = nn.Conv2d(incoming, width, 3, stride=2 if self.added else 1, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        if self.added:
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.added, self.added))
        return (branch + x).relu()


class CifarResNet(nn.Module):
    """He et al. 2015, section 4.2. Layer names fit the weights of akamaster/pytorch_resnet_cifar10."""

    def __init__(self, depth: int, classes: int = 10) -> None:
        super().__init__()
        if depth < 8 or depth % 6 != 2:
            raise NetslimError(f"A CIFAR ResNet cannot have depth {depth}. Use 6n + 2, such as 20 or 56.")

        def stage(incoming: int, width: int) -> nn.Sequential:
            return nn.Sequential(*(Block(width if n else incoming, width) for n in range(depth // 6)))

        self.conv1 = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = stage(16, 16), stage(16, 32), stage(32, 64)
        self.linear = nn.Linear(64, classes)
        self.preprocessing = _images(3, 32, **_IMAGENET)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(x)).relu())))
        return self.linear(functional.adaptive_avg_pool2d(x, 1).flatten(1))


BUILTIN: dict[str, Callable[..., nn.Module]] = {
    "lenet5": lenet5,
    "lenet5-caffe": lenet5_caffe,
    "fashion-teacher": fashion_teacher,
    "fashion-student": fashion_student,
    "fashion-small": fashion_small,
    "resnet50-cifar": resnet50_cifar,
    **{f"resnet{depth}": partial(CifarResNet, depth) for depth in (20, 32, 44, 56, 110)},
}
DOWNLOADING = (resnet50_cifar,)
"""Those that fetch weights unless they are given `pretrained=False`."""
