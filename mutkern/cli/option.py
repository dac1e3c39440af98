"""The options that several commands have."""

import functools
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from mutkern.device.capabilities import SIMULATORS
from mutkern.files import bundled, bundled_corpora
from mutkern.imported.settings import EVERY_INPUT, WEIGHTS, Imported
from mutkern.model import FAMILIES

Function = Callable[..., Any]
FOLDER = click.Path()  # for completion. What is wrong with one is said later


def stacked(*decorators: Function) -> Function:
    """The help shows them in this order."""
    return lambda function: functools.reduce(lambda f, outer: outer(f), reversed(decorators), function)


def completing(names: Callable[[], Iterable[str]], with_paths: bool = False) -> Function:
    def complete(context: click.Context, parameter: click.Parameter, start: str) -> list[CompletionItem]:
        # bash takes no words beside its own completion of files.
        found = [name for name in names() if name.startswith(start) and (start or not with_paths)]
        if found and with_paths:
            paths = (path for path in Path().iterdir() if path.name.startswith(start))
            found += [f"{path}/" if path.is_dir() else str(path) for path in paths]
        items = [CompletionItem(text) for text in dict.fromkeys(found)]
        return items or [CompletionItem(start, type="file")] * with_paths

    return complete


rules = click.option(
    "--rules", multiple=True, type=FOLDER, metavar="DIR", help="Also use the rules in this folder."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
device = click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda", *SIMULATORS]),
    metavar="[auto|cpu|cuda]",
    default="auto",
    help="cuda is the GPU, cpu the simulator. auto, the default, takes the GPU if there is one. "
    "With cpu:sm_90 or the like, the simulator reports that compute capability.",
)
jobs = click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1),
    metavar="N",
    help="Worker processes. Default: one a core, as far as memory goes.",
)
sample = click.option(
    "--sample", type=click.IntRange(1), metavar="N", help="N mutants, and that share of the controls."
)


def _named_ends(kind: type, default_name: str = "") -> Function:
    def parse(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
        found = {}
        for text in texts:
            name, _, ends = text.rpartition("=")
            low, colon, high = ends.partition(":")
            try:
                found[name or default_name] = (kind(low), kind(high if colon or default_name else low))
            except ValueError:
                found[""] = (None, None)
            if "" in found:
                raise click.BadParameter(f"write {parameter.metavar}, not {text!r}")
        return found

    return parse


def corpus_folder(required: bool) -> Function:
    return click.option(
        "--corpus",
        required=required,
        shell_complete=completing(bundled_corpora, True),
        metavar="DIR",
        help="A folder of problems, KernelBench files or a FlashInfer-Bench data set; "
        f"or a bundled one: {', '.join(bundled_corpora())}.",
    )


import_settings = stacked(
    click.option(
        "--size",
        "sizes",
        multiple=True,
        metavar="NAME=N[:MOST]",
        callback=_named_ends(int),
        help="A size of an imported problem, or its legal range.",
    ),
    click.option(
        "--range",
        "ranges",
        multiple=True,
        metavar="[INPUT=]LOW:HIGH",
        callback=_named_ends(float, EVERY_INPUT),
        help="The legal values of an imported problem's inputs.",
    ),
    click.option(
        "--max-elements",
        type=click.IntRange(1),
        metavar="N",
        help="Scale KernelBench problems down to this. Default: 65536.",
    ),
    click.option(
        "--weights",
        type=click.Choice(WEIGHTS),
        help="How a KernelBench solution gets the model's weights. Default: either.",
    ),
)


def take_import_settings(options: dict[str, Any]) -> dict[str, Any]:
    """Removes the options that are settings of `Imported`, and returns those that were given."""
    named = {n: options.pop(n, None) for n in ("solutions", "sizes", "ranges", "max_elements", "weights")}
    return {name: value for name, value in named.items() if value}


def corpus(function: Function, required: bool = True) -> Function:
    """The function gets one argument, `corpus`, for all of these."""

    @functools.wraps(function)
    def with_corpus(corpus: str | None, **options: Any) -> Any:
        if (given := take_import_settings(options)) and corpus is None:
            raise click.UsageError("--solution, --size, --range and --max-elements go with --corpus")
        return function(corpus=Imported(corpus, **given) if corpus and given else corpus, **options)

    decorated: Function = stacked(
        corpus_folder(required),
        click.option(
            "--solution",
            "solutions",
            type=click.Path(),
            multiple=True,
            metavar="FILE",
            help="A KernelBench solution that lies elsewhere.",
        ),
        import_settings,
    )(with_corpus)
    return decorated


def _shard(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is not None and not re.fullmatch(r"\d{1,9}/\d{1,9}", text):
        raise click.BadParameter(f"write K/N, such as 1/4; not {text!r}")
    return None if text is None else (int(text.partition("/")[0]), int(text.partition("/")[2]))


resume = click.option(
    "--resume", is_flag=True, help="Keep the verdicts that an unfinished run left in --out."
)
spreading = stacked(
    click.option(
        "--shard", metavar="K/N", callback=_shard, help="Only the Kth of N parts, for `mutkern merge`."
    ),
    click.option("--ray", metavar="ADDRESS", help="Run on this Ray cluster."),
    resume,
)


def selection(function: Function, needs_corpus: bool = True) -> Function:
    function = click.option(
        "--rule",
        multiple=True,
        metavar="GLOB",
        shell_complete=completing(
            lambda: (p.stem for name in FAMILIES for p in bundled("rules").glob(f"{name}/*.toml"))
        ),
        help="Only these rules. Repeatable.",
    )(rules(function))
    function = click.option(
        "--family",
        multiple=True,
        metavar="F",
        shell_complete=completing(lambda: FAMILIES),
        help=f"Only this family: {', '.join(FAMILIES)}. Repeatable.",
    )(function)
    return corpus(function, needs_corpus)


def folder(corpus: str | Imported) -> Path:
    """Returns the folder that the files in a report are named from."""
    path = Path(corpus.path if isinstance(corpus, Imported) else corpus)
    return path.parent if path.is_file() else path


def echo(data: object, as_json: bool, render: Callable[[], str]) -> None:
    """Prints a command's result in the form that --json asks for."""
    click.echo(json.dumps(data, indent=1) if as_json else render())
