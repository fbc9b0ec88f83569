"""Every command and its options, named as in the library. One that is left out keeps its default there."""

from collections.abc import Callable
from typing import Any, NamedTuple

from netslim.cli import values as v


class Option(NamedTuple):
    usage: str
    """`--name VALUE`, `--name VALUE...` for a list, `--flag`, `--no-flag`, or `NAME` for a positional."""
    help: str
    parse: Callable[[str], Any] = str
    required: bool = False
    aliases: tuple[str, ...] = ()


class Command(NamedTuple):
    help: str
    example: str
    groups: dict[str, list[Option]]


O = Option  # noqa: E741

_FORMS = (
    "a built-in name, file.py:Class, package.module:function, timm:NAME, hf:NAME, a hub folder, a file, "
    "or event-ssm:PRESET (a name or a .yaml file; change its settings with NAME=VALUE)"
)
MODEL = O("MODEL", _FORMS)
BUILDING = [
    O("--weights FILE", "a state dict or safetensors file"),
    O("--arg NAME=VALUE", "a constructor argument, such as classes=5; repeat for more", v.setting),
]
INPUTS = [
    O("--size N...", "resize images to this side, or height and width", v.shape),
    O("--mean X...", "pixels become (pixel / divisor - mean) / std; one value, or one a channel", v.numbers),
    O("--std X...", "the deviation in that formula", v.numbers),
    O("--divisor X", "255, or 1 for a model that takes 0-255", float),
    O("--class-names NAMES", "in the order of the outputs: a,b,c or a file with one a line"),
    O("--tokenizer NAME", "a hub model or folder with the tokenizer for sentences"),
    O("--max-length N", "the most tokens kept of a sentence", int),
]
LOADING = {"the model": BUILDING, "its inputs (built-in, hub and saved models know their own)": INPUTS}

DATA = O("--data DATA", "a file, a folder, or mnist, fashion-mnist or cifar10; add :test to choose a split")
NEEDED_DATA = DATA._replace(required=True)
VALIDATION = O("--validation DATA", "held-out data, or a share of --data such as 0.1", v.share_or_data)
EXAMPLE = O(
    "--example SHAPE|DATA",
    "a batch's shape such as 1,3,224,224, or data; needed if the model does not know its inputs",
    v.shape_or_data,
    aliases=("--input-shape",),
)
EXAMPLE_OR_DATA = EXAMPLE._replace(aliases=("--input-shape", "--data"))
TRANSFORM = O("--transform CODE", "file.py:function for each sample, instead of the preprocessing", v.code)
OUT = O("--out PATH", "the .pt2 to write, or a folder for it (netslim-out); or .onnx, .safetensors and so on")
OUTPUT = O("--output KEY", "the key or index that counts, for a model with several outputs", v.literal)
METRIC = O("--metric NAME", "top1, top5, loss, or file.py:function(outputs, labels)", v.name_or_code)
LOSS = O("--loss CODE", "such as torch.nn.functional:l1_loss; by default cross-entropy or MSE", v.code)
SEED = O("--seed N", "the same seed gives the same result (0)", int)
DEVICE = O("--device NAME", "cpu, cuda or mps")
QUIET = O("--no-progress", "show no progress")
IGNORE = O("--ignore LAYER...", "layers that keep their outputs; wildcards work", v.names)
PLOT = O("--plot FILE", "draw the result into a .png, .svg or .pdf")
THREADS = O("--threads N", "threads of the runtime (1)", int)

OPTIMISING = [
    O("--batch-size N", "samples in a step (64)", int),
    O("--accumulate N", "batches whose gradients make one step (1)", int),
    O("--optimizer NAME", "adamw, adam, sgd, muon, or file.py:function(parameters)", v.name_or_code),
    O("--lr X", "the peak learning rate; by default it follows the size of the weights", float),
    O("--lr-factor X", "scale the default rate", float),
    O("--momentum X", "for sgd (0.9)", float),
    O("--weight-decay X", "weight decay", float),
    O("--schedule NAME", "linear, cosine, constant, or file.py:function(fraction)", v.name_or_code),
    O("--warmup SHARE", "the share of the steps over which the rate rises", float),
    O("--clip X", "the largest gradient norm", float),
    O("--label-smoothing X", "label smoothing", float),
    O("--l1 X", "an L1 penalty on the weights", float),
    O("--l2 X", "an L2 penalty on the weights", float),
    O("--penalty CODE", "file.py:function(model), added to the loss", v.code),
    O("--augment NAMES", "any of crop,flip,mixup, or file.py:function(batch)", v.name_or_code),
    O("--callbacks CODE", "file.py:name of a list of callbacks, such as a sparsity schedule", v.code),
    O("--checkpoint FILE", "save progress here, and resume from it"),
    O("--checkpoint-seconds X", "how often (60)", float),
    O("--precision NAME", "float32 or bfloat16; by default whichever suits the device"),
    O("--compile", "use torch.compile"),
    O("--no-cuda-graphs", "do not replay steps as CUDA graphs"),
]
TRAINING = [
    NEEDED_DATA,
    VALIDATION,
    O("--epochs N", "passes over the data (3)", int),
    O("--seconds X", "train for this long instead", float),
    *(OUT, PLOT, LOSS, METRIC, OUTPUT, TRANSFORM, SEED, DEVICE, QUIET),
]
CHOOSING = [
    O("--criterion NAME", "repair (the default with data), l1, l2, random, taylor, or code", v.name_or_code),
    O("--scope NAME", "layer, or global for one ranking of all layers"),
    O("--multiple N", "round narrowed widths to a multiple of this", int),
    O("--include LAYER...", "prune only these layers; wildcards work", v.names),
    IGNORE,
    O("--samples N", "how many to calibrate on", int),
]
_PATTERNS = "channels, heads, feedforward, blocks (join with +), weights, or N:M such as 2:4"

COMPRESS = [
    MODEL,
    NEEDED_DATA,
    VALIDATION,
    O("--max-drop POINTS", "the accuracy that you can spare (1)", float),
    O("--minutes X", "the time to search for (10)", float),
    O("--max-ms X", "instead of a budget: the most accurate file that takes at most this long", float),
    O("--max-bytes SIZE", "likewise for its size, such as 20KiB", v.size_in_bytes),
    O("--max-ram SIZE", "likewise for a .tflite file's working memory", v.size_in_bytes),
    O("--target NAME", "onnxruntime, openvino or litert"),
    O("--objective NAME", "latency or size"),
    O("--batch-size N", "the batch that the file will run with (1)", int),
    THREADS,
    O(
        "--example SHAPE|DATA",
        "inputs of the deployment's size, to time files on (from the data)",
        v.shape_or_data,
    ),
    O("--out FOLDER", "where the results go (netslim-out)"),
    O("--no-resume", "start afresh, even if a run of the same job left an answer there"),
    *(IGNORE, METRIC, OUTPUT, TRANSFORM, SEED, DEVICE, QUIET),
]
DISTILL = [
    O("STUDENT", _FORMS),
    O("TEACHER", "likewise, or an exported file"),
    O("--teacher-weights FILE", "the teacher's state dict or safetensors file"),
    O("--teacher-arg NAME=VALUE", "an argument of the teacher's constructor", v.setting),
    O("--temperature X", "how much to soften the outputs", float),
    O("--label-weight SHARE", "the labels' share of the loss", float),
    O("--features LAYERS", "also match inner layers: true for the last, or a list of names", v.features),
    O("--feature-weight X", "the weight of that match", float),
]
PRUNE = [
    MODEL,
    DATA,
    O("--amount SHARE", "the share to remove from each layer, or layer=share,layer=share", v.amount),
    O("--keep-macs SHARE", "instead: the share of the multiply-accumulates to keep", float),
    O("--pattern NAME", _PATTERNS),
    *CHOOSING,
    O("--no-shrink", "keep the full size, with zeros"),
    *(EXAMPLE, OUT, OUTPUT, TRANSFORM, SEED, QUIET),
]
SIMPLIFY = [
    *(MODEL, EXAMPLE_OR_DATA, OUT),
    O("--fold-norms", "merge batch norms into the layers before them"),
    O("--drop-outputs", "also remove constant channels from the outputs"),
]
EXPORT = [
    MODEL,
    O("--out FILE", "a .onnx, .xml, .tflite or .pt2 (netslim-out/model.onnx)", aliases=("--path",)),
    O("--int8 DATA", "quantize, calibrating on this data"),
    EXAMPLE_OR_DATA,
    O("--dynamic WHICH", "the sizes that may vary: true for all, batch, or false", v.literal),
    O("--batch-size N", "the batch of a file with fixed shapes", int),
    O("--channels-last BOOL", "take images as (N, H, W, C); the default for .tflite", v.boolean),
    O("--keep-float LAYERS", "layers to leave out of int8, as a,b,c (auto)", v.layers_or_auto),
    O("--samples N", "how many to calibrate on (128)", int),
    O("--input-names NAME...", "the names of the file's inputs", v.names),
    O("--output-names NAME...", "and of its outputs", v.names),
    O("--c-array", "also write a .tflite as a C header"),
    *(TRANSFORM, QUIET),
]
EVALUATE = [
    *(MODEL, NEEDED_DATA, METRIC, LOSS, OUTPUT, TRANSFORM, DEVICE, QUIET),
    O("--batch-size N", "samples scored at a time", int),
]
BENCHMARK = [
    O("MODELS...", f"each {_FORMS}; speeds are relative to the first"),
    EXAMPLE_OR_DATA,
    O("--batch-size N", "samples in a call (1)", int),
    THREADS,
    O("--seconds X", "the time to spend in all (2)", float),
]
SWEEP = [
    *(MODEL, NEEDED_DATA, VALIDATION),
    O("--amounts SHARE...", "the shares to remove", v.numbers),
    O("--patterns NAME...", _PATTERNS, v.names),
    O("--epochs N", "also score each result after this much fine-tuning", int),
    *(*CHOOSING, PLOT, METRIC, LOSS, OUTPUT, TRANSFORM, SEED, DEVICE, QUIET),
]

COMMANDS = {
    "compress": Command(
        "find the fastest file that stays within an accuracy budget",
        "resnet56 --weights resnet56.th --data cifar10 --max-drop 1 --minutes 10",
        {"options": COMPRESS, **LOADING},
    ),
    "demo": Command(
        "train and compress a small network on bundled data, in under two minutes",
        "",
        {"options": [O("--out FOLDER", "where the results go (netslim-demo)")]},
    ),
    "train": Command(
        "train a model on labelled data",
        "lenet5-caffe --data mnist --validation 0.1 --out lenet.pt2",
        {"options": [MODEL, *TRAINING], "optimising": OPTIMISING, **LOADING},
    ),
    "distill": Command(
        "train a student to answer as a teacher does",
        "fashion-student teacher.pt2 --data fashion-mnist --epochs 10",
        {"options": [*DISTILL, *TRAINING], "optimising": OPTIMISING, **LOADING},
    ),
    "prune": Command(
        "remove channels, heads, blocks or weights, and repair what stays",
        "lenet.pt2 --data mnist --keep-macs 0.25 --out small.pt2",
        {"options": PRUNE, **LOADING},
    ),
    "simplify": Command(
        "remove the dead parts of a masked model, keeping its function",
        "net.py:Net --weights masked.pt --example 1,3,224,224",
        {"options": SIMPLIFY, **LOADING},
    ),
    "export": Command(
        "write a verified file for a runtime, in float or int8",
        "small.pt2 --out small.onnx --int8 mnist",
        {"options": EXPORT, **LOADING},
    ),
    "evaluate": Command(
        "score a model or an exported file; on the test split, if the data has one",
        "small.onnx --data mnist",
        {"options": EVALUATE, **LOADING},
    ),
    "benchmark": Command(
        "time models and exported files side by side",
        "dense.onnx small.onnx --batch-size 64",
        {"options": BENCHMARK, **LOADING},
    ),
    "summary": Command(
        "list each layer's shape, parameters, MACs and zeros",
        "timm:resnet18.a1_in1k",
        {"options": [MODEL, EXAMPLE_OR_DATA], **LOADING},
    ),
    "sweep": Command(
        "measure accuracy against the amount pruned",
        "lenet.pt2 --data mnist --amounts 0.5 0.7 0.9 --plot sweep.png",
        {"options": SWEEP, "fine-tuning": OPTIMISING, **LOADING},
    ),
    "load": Command(
        "show what a model takes, and with --out save it as a .pt2",
        "model.keras --out model.pt2",
        {"options": [MODEL, EXAMPLE_OR_DATA, O("--out FILE", "the file to write")], **LOADING},
    ),
}
