"""The table of options as an argparse parser."""

import argparse
import difflib
import importlib.metadata
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import netslim
from netslim.cli import values
from netslim.cli.options import COMMANDS, Command, Option


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help\n")


class _Join(argparse.Action):
    """A list whose items are parted by spaces, by commas or by repeating the option."""

    def __call__(self, _: Any, found: argparse.Namespace, parts: Any, option: str | None = None) -> None:
        setattr(
            found, self.dest, [*getattr(found, self.dest, ()), *(item for part in parts for item in part)]
        )


def parse(words: Sequence[str]) -> dict[str, Any]:
    """The command's name under "command", and each option that was given under its name in the library."""
    words = [re.sub(r"^--[\w-]+", lambda name: name[0].replace("_", "-"), word) for word in words]
    if not words or words[0] not in COMMANDS:
        _overview(words)
    name, *words = words
    parser = _parser(name, COMMANDS[name])
    found, rest = parser.parse_known_intermixed_args(words)
    options = {key: value for key, value in vars(found).items() if value is not None}
    for word in rest:
        if word.startswith("-") or "=" not in word or name == "demo":
            known = [each.usage.split()[0] for group in COMMANDS[name].groups.values() for each in group]
            parser.error(f"{word} is not an option{_suggestion(word, known)}")
        try:  # a bare NAME=VALUE is short for --arg NAME=VALUE
            options.setdefault("arg", []).append(values.setting(word))
        except argparse.ArgumentTypeError as error:
            parser.error(str(error))
    return {"command": name, **options}


def _suggestion(word: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(word.partition("=")[0], known, n=1, cutoff=0.7)
    return f" (did you mean {close[0]}?)" if close else ""


def _overview(words: Sequence[str]) -> NoReturn:
    listing = "\n".join(f"  {name:<11}{command.help}" for name, command in COMMANDS.items())
    parser = _Parser(
        "netslim",
        usage="netslim COMMAND [options]",
        description=f"{netslim.__doc__}\n\ncommands:\n{listing}",
        epilog="netslim COMMAND --help lists a command's options. To see it work, run: netslim demo",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("netslim"))
    parser.parse_known_args(["--help"] if not words or words[0] == "help" else words[:1])
    parser.error(f"{words[0]} is not a command{_suggestion(words[0], list(COMMANDS))}")


def _parser(name: str, command: Command) -> _Parser:
    shown = [
        each.usage for each in command.groups["options"] if each.required or not each.usage.startswith("-")
    ]
    parser = _Parser(
        f"netslim {name}",
        usage=" ".join(["netslim", name, *shown, "[options]"]),
        description=f"{command.help[0].upper()}{command.help[1:]}.",
        epilog=f"Example: netslim {name} {command.example}",
        allow_abbrev=False,  # --out and --output differ
    )
    for title, options in command.groups.items():
        group = parser if title == "options" else parser.add_argument_group(title)
        for option in options:
            _add(group, option)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def _add(group: Any, option: Option) -> None:
    flag, _, value = option.usage.removesuffix("...").partition(" ")
    many = option.usage.endswith("...")
    if not flag.startswith("-"):
        group.add_argument(flag.lower(), metavar=flag, help=option.help, nargs="+" if many else None)
        return
    settings: dict[str, Any] = {
        "help": option.help,
        "default": argparse.SUPPRESS,
        "required": option.required,
    }
    if not value:
        action = "store_false" if flag.startswith("--no-") else "store_true"
        settings |= {"action": action, "dest": flag.removeprefix("--").removeprefix("no-").replace("-", "_")}
    else:
        settings |= {"type": option.parse, "metavar": value}
        settings |= {"action": _Join, "nargs": "+"} if many else {}
        settings |= {"action": "append"} if option.parse is values.setting else {}
    group.add_argument(flag, *option.aliases, **settings)
