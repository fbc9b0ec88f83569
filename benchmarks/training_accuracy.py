"""What the default recipe reaches, on test sets that choose nothing.

    python benchmarks/training_accuracy.py DATA [--only mnist fashion]

DATA holds mnist/, fashion-mnist/, cifar10/, photos/, sst2/ and models/resnet56.th.
"""

import argparse
import statistics
from pathlib import Path

import torch

from netslim.data import as_source
from netslim.models import load_model
from netslim.runtimes.timer import cpu_name
from netslim.training import distill, evaluate, train


def mnist(data):
    for name in ("lenet5-caffe", "lenet5"):
        model = load_model(name)
        history = train(model, data / "mnist", epochs=3)
        print(f"{name}, 3 epochs: {evaluate(model, data / 'mnist').top1:.2f}% in {history.seconds:.1f} s")


def fashion(data):
    teacher = load_model("fashion-teacher")
    source, test = (
        as_source(data / "fashion-mnist", split=part, model=teacher) for part in ("train", "test")
    )
    train(teacher, source, epochs=10)
    print(f"teacher, 10 epochs: {evaluate(teacher, test).top1:.2f}%")
    ways = {
        "teacher alone": lambda model, seed: distill(model, teacher, source.unlabelled(), 10, seed=seed),
        "teacher and labels": lambda model, seed: distill(model, teacher, source, 10, seed=seed),
        "labels alone": lambda model, seed: train(model, source, 10, seed=seed),
    }
    for title, way in ways.items():
        scores = []
        for seed in range(3):
            student = load_model("fashion-student", seed=seed)
            way(student, seed)
            scores.append(evaluate(student, test).top1)
        print(f"student, {title}: {statistics.mean(scores):.2f}% {[round(score, 2) for score in scores]}")


def fine_tune(name, model, source, test, **options):
    before = evaluate(model, test).top1
    history = train(model, source, epochs=1, **options)
    print(f"{name}, {history.steps} steps: {before:.2f}% before, {evaluate(model, test).top1:.2f}% after")


def resnet56(data):
    model = load_model("resnet56", data / "models" / "resnet56.th")
    source, test = (as_source(data / "cifar10", split=part, model=model) for part in ("train", "test"))
    fine_tune("ResNet-56", model, source.sample(3200), test.sample(2000))


def resnet18(data):
    model = load_model("timm:resnet18.a1_in1k")
    fine_tune("ResNet-18", model, *as_source(data / "photos", model=model).split(0.5), batch_size=32)


def distilbert(data):
    for name, arguments in (
        ("-finetuned-sst-2-english", {}),
        ("", {"architecture": "AutoModelForSequenceClassification"}),
    ):
        model = load_model(f"hf:distilbert/distilbert-base-uncased{name}", arguments=arguments)
        source, test = (as_source(data / "sst2" / f"{part}.tsv", model=model) for part in ("train", "dev"))
        fine_tune(f"distilbert-base-uncased{name}", model, source.sample(2560), test)


def main():
    tasks = {task.__name__: task for task in (mnist, fashion, resnet56, resnet18, distilbert)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", default=list(tasks), choices=list(tasks))
    args = parser.parse_args()
    print(f"{cpu_name()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for name in args.only:
        tasks[name](args.data)


if __name__ == "__main__":
    main()
