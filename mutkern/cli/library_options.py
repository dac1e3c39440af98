"""The options that name a library's files, its tests, or a command as the checker."""

import functools
from typing import Any

import click
from click.core import ParameterSource

from mutkern.cli import option
from mutkern.command import Command
from mutkern.model import PRECISIONS, VARIATIONS

mutate = click.option(
    "--mutate",
    multiple=True,
    type=click.Path(),
    metavar="FILE",
    help="A library's file with kernels, which its tests check. Repeatable.",
)
build = click.option(
    "--build",
    metavar="LINE",
    help="The shell command that builds the project with nvcc, such as 'make'. It runs once, in a copy.",
)
precision = click.option(
    "--precision",
    type=click.Choice(PRECISIONS),
    help="The least precise arithmetic that is correct for a library. Default: that of the unchanged code.",
)
variations = option.stacked(
    click.option(
        "--variations",
        type=click.IntRange(0),
        metavar="N",
        help=f"Try N variations of a library's tests, and write tests.patch. Default: {VARIATIONS}.",
    ),
    click.option(
        "--legal",
        multiple=True,
        metavar="NAME=LIMIT",
        help="Limit the variations of a test's parameter or tensor: n=16..4096:16, mode=sum,mean or x=fixed.",
    ),
)


class WithPytestArgs(click.Command):
    """A command that passes what follows `--` to pytest, if it is about a library."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        settings = ctx.default_map or {}
        is_library = settings.get("mutate") or any(word.partition("=")[0] == "--mutate" for word in args)
        end = args.index("--") if is_library and "--" in args else len(args)
        ctx.meta["pytest_args"] = args[end + 1 :] or settings.get("pytest-args", [])
        return super().parse_args(ctx, args[:end])


def command(function: option.Function) -> option.Function:
    """Gives the function one argument, `command`, for the three options that describe one."""

    @functools.wraps(function)
    def with_command(command: str | None, accept: str | None, reject: str | None, **options: Any) -> Any:
        if command is None and (accept or reject):
            raise click.UsageError("--accept and --reject go with --command")
        described = None if command is None else Command(command, accept=accept, reject=reject)
        return function(command=described, **options)

    decorated: option.Function = option.stacked(
        click.option(
            "--command",
            metavar="LINE",
            help="A program as the checker, such as 'python eval.py {solution}'. Exit code 0 accepts.",
        ),
        click.option(
            "--accept",
            metavar="REGEX",
            help="The command accepts a kernel only if its output has this, whatever it exits with.",
        ),
        click.option(
            "--reject", metavar="REGEX", help="The command rejects a kernel if its output has this."
        ),
    )(with_command)
    return decorated


def search(variations: int | None, legal: tuple[str, ...]) -> dict[str, Any]:
    """The arguments with which the API takes the options of `variations`."""
    limits = dict(limit.partition("=")[::2] for limit in legal)
    return {"variations": VARIATIONS if variations is None else variations, "legal": limits}


def tests(paths: tuple[str, ...], command: Command | None) -> dict[str, Any]:
    """The arguments with which the API takes a library's tests."""
    if bool(paths) == bool(command):
        raise click.UsageError("Give either TESTS or --command.")
    return {"tests": command or paths, "pytest_args": click.get_current_context().meta["pytest_args"]}


def subject(corpus: Any, mutate: tuple[str, ...], precision: str | None, build: str | None) -> dict[str, Any]:
    """The arguments that name a corpus or a library. A corpus counts before a library in pyproject.toml."""
    is_given = click.get_current_context().get_parameter_source("mutate") is ParameterSource.COMMANDLINE
    if not (corpus or mutate):
        raise click.UsageError("Give --corpus, or a library's file with --mutate.")
    library = {"mutate": mutate, "precision": precision, "build": build}
    return {"corpus": corpus} | (library if is_given or not corpus else {})
