"""The command that audits timers."""

from pathlib import Path
from typing import Any

import click

import mutkern
from mutkern.cli import option, outcome
from mutkern.cli.audit import Superseding, resumable
from mutkern.cli.progress import progress_display
from mutkern.report.schema import to_json
from mutkern.timing.source import presets


@click.command("audit-timer", cls=Superseding)
@click.argument(
    "timers",
    nargs=-1,
    required=True,
    metavar="TIMER...",
    shell_complete=option.completing(presets, with_paths=True),
)
@click.option(
    "--cache",
    type=click.Choice(["any", "cold"]),
    default="any",
    help="With cold, a timer that leaves inputs in L2 fails. Default: any.",
)
@click.option("--rule", multiple=True, metavar="GLOB", help="Only these probes' rules. Repeatable.")
@option.rules
@click.option(
    "--out",
    default="mutkern.out",
    type=option.FOLDER,
    metavar="DIR",
    help="Where timers.json and the report go. Default: mutkern.out.",
)
@outcome.options
@option.resume
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="Limit on one probe. Default: 120, plus 100 times that of the timer's first call.",
)
@click.option("--explain/--no-explain", default=True, help="Try a remedy for each finding. On by default.")
def audit_timer(timers: tuple[str, ...], outcome: outcome.Outcome, **options: Any) -> None:
    """Hand a timer honest kernels and cheats whose true cost is known. It needs a GPU.

    TIMER is a Python file with measure(kernel, *inputs), which returns seconds, or with compare(candidate,
    baseline, *inputs), which returns a speed-up. Raising rejects the kernel. Several timers are compared.

    These are bundled: do_bench, do_bench_cudagraph, torch_benchmark, kernelbench, kernelbench_host,
    flashinfer_bench, sol_execbench, gpu_mode, and mutkern's own paired and paired_compare.

    \b
    mutkern audit-timer do_bench
    mutkern audit-timer bench.py --cache cold --min-detection 100
    """
    baseline = to_json(outcome.baseline) if outcome.baseline else None
    with resumable(), progress_display() as progress:
        report = mutkern.audit_timers(timers, baseline=baseline, progress=progress, **options)
    outcome.deliver(report, Path(options["out"]))
