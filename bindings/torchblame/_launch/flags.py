"""The flags of a run, which come from the command line or from ``TORCHBLAME_OPTIONS``."""

import argparse
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from torchblame._launch.screen import say_in_one_line
from torchblame._util.options import Options

Flags = dict[str, Any]  # It has only those that were given, with underscores in their names.


class BadUsage(Exception):
    """Its message names the flag or the file that cannot be used."""


class Parser(argparse.ArgumentParser):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **arguments)

    def error(self, message: str) -> NoReturn:
        raise BadUsage(message)

    def add_run_flags(self) -> None:
        add, switch = self.add_argument, argparse.BooleanOptionalAction
        add(
            "--report",
            metavar="FILE",
            help="write the report as JSON if the run fails, and log all reports beside it",
        )
        Options.add_flags(self)
        add("--native-frames", action=switch, help="continue tracebacks into C++")
        add(
            "--verbose", action=switch, help="say that the job is watched, and sum it up at the end"
        )


class RunFlags(Parser):
    """Reads the flags of a run one by one, so that a wrong one costs no other."""

    def __init__(self) -> None:
        super().__init__(add_help=False)
        self.add_run_flags()
        self.given: Flags = {}

    def names(self) -> dict[str, argparse.Action]:
        return {name[2:]: each for each in self._actions for name in each.option_strings}

    def take(self, words: Sequence[str]) -> None:
        flags, unknown = self.parse_known_args(words)
        self.given = outranking(vars(flags), self.given)
        if unknown and unknown[0].startswith("--"):
            known = ", ".join(f"--{name}" for name in self.names())
            raise BadUsage(f"{unknown[0]} is no flag of a run; the flags are {known}")
        if unknown:
            raise BadUsage(f"{shlex.join(unknown)} belongs to no flag")


def outranking(higher: Flags, lower: Flags) -> Flags:
    """A code stays silenced wherever it was named."""
    return lower | higher | {"ignore": [*lower.get("ignore", ()), *higher.get("ignore", ())]}


def _one_by_one(text: str) -> Iterator[str]:
    try:
        words = shlex.split(text)
    except ValueError:  # A quote that is never closed must not swallow the flags behind it.
        yield from re.split(r"\s+(?=--)", text)
        return
    starts = [at for at, word in enumerate(words) if at == 0 or word.startswith("--")]
    for start, end in zip(starts, [*starts[1:], None], strict=False):
        yield shlex.join(words[start:end])


def flags_in_variable(text: str) -> Flags:
    flags = RunFlags()
    for flag in _one_by_one(text):
        try:
            flags.take(shlex.split(flag))
        except (BadUsage, ValueError) as slip:
            cause = slip if isinstance(slip, BadUsage) else f"{flag}: {slip}"
            say_in_one_line(f"TORCHBLAME_OPTIONS: {cause}; the job is watched without that")
    return flags.given
