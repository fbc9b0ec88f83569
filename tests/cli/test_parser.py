"""The command line's words, and that they are the library's."""

import dataclasses
import inspect
import shlex
import subprocess
import sys

import pytest

import netslim
from netslim.cli import main
from netslim.cli.options import COMMANDS
from netslim.cli.parser import parse
from netslim.training import Recipe


def names(options):
    flags = (option.usage.split()[0].removesuffix("...") for option in options)
    return {flag.lower().removeprefix("--").removeprefix("no-").replace("-", "_") for flag in flags}


@pytest.mark.parametrize("verb", sorted(set(COMMANDS) - {"demo", "load"}))
def test_options_are_the_verbs_own(verb):
    groups = COMMANDS[verb].groups
    offered = names(option for title, group in groups.items() if "model" not in title for option in group)
    parameters = inspect.signature(getattr(netslim, verb)).parameters
    taken = set(parameters) - {"options"}
    if verb in ("train", "distill"):
        taken |= {field.name for field in dataclasses.fields(Recipe)} - {"on_interrupt"}
    assert taken - offered <= {"path"}
    if verb != "sweep":  # it hands the rest on to prune and train
        assert offered - taken <= {"out", "plot", "teacher_weights", "teacher_arg", "batch_size"}


def test_the_models_options_are_those_of_load():
    offered = names(option for group in COMMANDS["load"].groups.values() for option in group)
    assert offered - {"arg", "example", "out"} <= set(inspect.signature(netslim.load).parameters)


def test_help_does_not_import_torch():
    script = (
        "import contextlib, sys\nfrom netslim.cli import main\n"
        f"for words in [[], *([name, '--help'] for name in {list(COMMANDS)})]:\n"
        "    with contextlib.suppress(SystemExit): main(words)\n"
        "sys.exit('torch' in sys.modules or 'numpy' in sys.modules)"
    )
    shown = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert shown.count("usage: netslim") == len(COMMANDS) + 1
    assert shown.count("--json") == len(COMMANDS)
    subprocess.run([sys.executable, "-m", "netslim", "--version"], check=True, capture_output=True)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_helps_example_parses(name):
    assert parse([name, *shlex.split(COMMANDS[name].example)])["command"] == name


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--mean 0.1 0.2 0.3 --std 0.4,0.5,0.6", {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6]}),
        ("--size 24x32 --max_drop=2", {"size": [24, 32], "max_drop": 2.0}),
        ("--ignore a,b --ignore c", {"ignore": ["a", "b", "c"]}),
        ("--validation 0.1", {"validation": 0.1}),
        (
            "--validation 2024 --output 1 --no-progress",
            {"validation": "2024", "output": 1, "progress": False},
        ),
        ("--arg n=[1,2] act=relu deep=false", {"arg": [("n", [1, 2]), ("act", "relu"), ("deep", False)]}),
    ],
)
def test_values(words, expected):
    found = parse(["compress", "m", "--data", "d", *words.split()])
    assert found == {"command": "compress", "model": "m", "data": "d", "json": False} | expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("compres", "did you mean compress?"),
        ("compress m", "required: --data"),
        ("compress m --data d --minute 3", "did you mean --minutes?"),
        ("compress m --data d --minutes few", "invalid float value: 'few'"),
        ("train m --data d --arg classes", "NAME=VALUE"),
        ("train m --data d --loss mse", "file.py:name"),
    ],
)
def test_bad_usage_is_one_line(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
