"""Experiment 3: distil a Fashion-MNIST teacher into a small student, and write both as int8 .tflite files."""

from common import MODEL, REFERENCE, main

import netslim
from netslim.report import compare
from netslim.training import predict

ADAM = {"optimizer": "adam", "schedule": "constant", "label_smoothing": 0}


def train(run):
    teacher = netslim.load(run.model or "fashion-teacher")
    data, _ = run.source("fashion-mnist", teacher).split(0.1)  # compress validates on the rest
    if not run.model:
        recipe = ADAM | {"lr": 0.001} if run.reference else {}
        run.show("Training the teacher", netslim.train(teacher, data, run.epochs(10), **recipe))
    run.show("Teacher", netslim.summary(teacher, data.example()))
    run.save(teacher, data, "teacher")


def distill(run):
    teacher, student, pupil = (
        run.open("teacher"),
        netslim.load("fashion-student"),
        netslim.load("fashion-student"),
    )
    # The teacher answers once, on images in its own layout and scale, which a Keras model's may differ in.
    answers = predict(teacher, run.source("fashion-mnist", teacher))
    data = run.source("fashion-mnist", student)
    recipe = ADAM | {"lr": 0.01, "temperature": 0.5} if run.reference else {}
    netslim.distill(student, answers, data.unlabelled(), run.epochs(10), **recipe)
    netslim.train(pupil, data, run.epochs(10))
    run.show("Student", netslim.summary(student, data.example()))

    models = {}
    for name, model in {"teacher": teacher, "student": student, "labels-only": pupil}.items():
        data, path = run.source("fashion-mnist", model), run.out / f"{name}.tflite"
        int8 = netslim.export(model, data.example(), path, int8=data, samples=100)
        models |= {name: model, f"{name}, int8": int8}
    run.show("Float and int8", compare(models, run.named("fashion-mnist")))


def compress(run):
    teacher = run.open("teacher")
    data, held_out = run.source("fashion-mnist", teacher).split(0.1)
    goal = {"objective": "size"} if run.quick else {"max_bytes": 20_000}  # a quick run may not get that far
    result = netslim.compress(
        teacher, data, held_out, minutes=run.minutes, target="litert", out=run.out, **goal
    )
    run.show("compress", result)
    run.show("The result", compare({"teacher": teacher, "small": result.path}, run.named("fashion-mnist")))


if __name__ == "__main__":
    main(__doc__, [train, distill, compress], minutes=1.5, reference=REFERENCE, model=MODEL)
