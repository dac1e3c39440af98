"""The command that judges given kernels."""

from pathlib import Path
from typing import Any, NoReturn

import click
import msgspec
from click.core import ParameterSource

import mutkern
from mutkern.cli import option
from mutkern.cli.progress import progress_display
from mutkern.errors import IncompleteError
from mutkern.files import Json
from mutkern.imported.settings import Imported
from mutkern.model import PRECISIONS, CandidateVerdict
from mutkern.report.schema.verification import Verification
from mutkern.report.verification import render


@click.command()
@click.argument("candidates", nargs=-1, required=True, type=click.Path(), metavar="CANDIDATE...")
@option.corpus_folder(required=False)
@click.option(
    "--reference", type=click.Path(), metavar="FILE", help="A KernelBench problem, or a folder of them."
)
@click.option("--problem", metavar="NAME", help="The problem to solve, if there are several.")
@option.import_settings
@click.option(
    "--require-kernel", is_flag=True, help="Answers must come from a kernel of the candidate's own."
)
@click.option(
    "--precision", type=click.Choice(PRECISIONS), help="The least precise arithmetic that is correct."
)
@click.option("--budget", type=click.IntRange(1), metavar="N", help="Inputs to try for each candidate.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=300.0,
    metavar="SECONDS",
    help="Limit on the search for one candidate. Default: 300.",
)
@click.option(
    "--out",
    default="mutkern.out",
    type=option.FOLDER,
    metavar="DIR",
    help="Where verify.json and the reproducers go. Default: mutkern.out.",
)
@option.device
@option.jobs
@option.spreading
@click.option("-v", "--verbose", is_flag=True, help="Print every candidate in full.")
@option.as_json
def verify(candidates: tuple[str, ...], verbose: bool, as_json: bool, **options: Any) -> None:
    """Search for an input on which a kernel is wrong.

    With --corpus, a CANDIDATE is a Python file that defines `kernel`. With --reference, it is a KernelBench
    solution. A folder stands for all such files in it.

    Exit codes: 0 all passed; 1 one is wrong; 4 none is wrong, but one is unknown.

    \b
    mutkern verify my_softmax.py --corpus examples/softmax
    mutkern verify runs/level1 --reference KernelBench/level1
    """
    is_from_settings = (
        click.get_current_context().get_parameter_source("corpus") is ParameterSource.DEFAULT_MAP
    )
    if options["reference"] and is_from_settings:
        options["corpus"] = None
    if settings := option.take_import_settings(options):
        options |= {
            key: Imported(options[key], **settings) for key in ("corpus", "reference") if options[key]
        }
    with progress_display() as progress:
        data = mutkern.verify(candidates, progress=progress, **options)
    deliver(data, Path(options["out"]), verbose, as_json)


def deliver(data: Json, out: Path, verbose: bool, as_json: bool = False) -> NoReturn:
    verification = msgspec.convert(data, Verification)
    option.echo(data, as_json, lambda: render(verification, out, verbose))
    verdicts = {result.verdict for result in verification.results}
    raise SystemExit(
        1
        if CandidateVerdict.WRONG in verdicts
        else IncompleteError.exit_code * (CandidateVerdict.UNKNOWN in verdicts)
    )
