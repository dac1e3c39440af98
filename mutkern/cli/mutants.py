"""The commands that look at single mutants, of a corpus or of a library."""

import functools
from pathlib import Path
from typing import Any

import click

import mutkern
from mutkern.cli import library_options, option
from mutkern.command import Command
from mutkern.installation import explaining_old_packages
from mutkern.report import text
from mutkern.report.gaps import describe_gaps

_library = option.stacked(library_options.mutate, library_options.build, library_options.precision)
_subject = option.stacked(functools.partial(option.corpus, required=False), _library, option.rules)


def _take_subject(options: dict[str, Any]) -> Path:
    """Turns the subject's options into the API's. Returns the folder that files are named from."""
    options |= library_options.subject(*map(options.pop, ("corpus", "mutate", "precision", "build")))
    return Path() if "mutate" in options else option.folder(options["corpus"])


@click.command(name="list")
@functools.partial(option.selection, needs_corpus=False)
@_library
@option.as_json
def list_(as_json: bool, **options: Any) -> None:
    """List the mutants and controls of a corpus, or of a library's files."""
    folder = _take_subject(options)
    with explaining_old_packages():
        from mutkern.api.mutants import list_with_gaps
    mutants, gaps = list_with_gaps(**options)
    option.echo(mutants, as_json, lambda: text.listing(mutants, folder))
    for sentence in describe_gaps(gaps):
        click.echo(sentence, err=True)


@click.command()
@click.argument("id")
@_subject
@option.as_json
def show(id: str, as_json: bool, **options: Any) -> None:
    """Show one mutant: its rule, diff and witness. ID may be any unique part of an id."""
    folder = _take_subject(options)
    mutant = mutkern.show_mutant(id, **options)
    option.echo(mutant, as_json, lambda: text.mutant_page(mutant, folder))


@click.command(cls=library_options.WithPytestArgs)
@click.argument("id")
@click.argument("tests", nargs=-1, metavar="[TESTS... [-- PYTEST_ARGS]]")
@_subject
@library_options.variations
@library_options.command
@option.device
@click.option(
    "--shrink/--no-shrink",
    default=True,
    help="Make the input as small and plain as it can be. On by default.",
)
@click.option(
    "--export", type=click.Path(), metavar="FILE", help="Save the inputs, expected and actual for torch.load."
)
def replay(id: str, tests: tuple[str, ...], command: Command | None, **options: Any) -> None:
    """Run one mutant, and show expected against actual. ID may be any unique part of an id.

    A mutant of a corpus runs on its witness. With --mutate, it runs under the library's TESTS.
    """
    folder = _take_subject(options)
    options |= library_options.search(options["variations"], options["legal"])
    if "mutate" in options:
        options |= library_options.tests(tests, command)
    click.echo(text.replay_page(mutkern.replay(id, **options), folder))
