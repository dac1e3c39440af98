"""Records the sweep on a GPU, or compares the simulator with the recording and prints a table."""

import collections
import functools
import multiprocessing
import os
import random
import re
import time
from pathlib import Path

import click
import torch
from tabulate import tabulate

from mutkern.compile import triton
from mutkern.device import choose, open_device
from mutkern.device.base import SIMULATED_ARCH
from sweep import results, running

RECORDING = Path(__file__).parents[1] / "recorded" / "sweep.npz"
_FORMS_IN_A_JOB = {"triton.language": 8, "libdevice": 8}  # NVRTC compiles many at once


@functools.cache
def _target(name):
    return choose(name)


def _run_job(device_name, forms):
    device, outcomes = open_device(_target(device_name)), []
    for form, outcome in zip(forms, running.run(forms, device), strict=True):
        outcomes.append((form, outcome))
        if outcome.ptx and outcome.error and device.is_broken():
            return outcomes, None
    return outcomes, _target(device_name).hardware


def _outcomes(forms, device, processes, seconds):
    """Yields each form with its outcome and the hardware, until the time is over or the GPU fails."""
    families, jobs, deadline = collections.defaultdict(list), [], time.monotonic() + seconds
    for form in forms:
        families[form.family].append(form)
    for family, members in families.items():
        size = _FORMS_IN_A_JOB.get(family, 40)
        jobs += [members[i : i + size] for i in range(0, len(members), size)]
    random.Random(0).shuffle(jobs)
    jobs.sort(key=lambda job: job[0].family in _FORMS_IN_A_JOB)  # the long ones first
    torch.set_num_threads(1)
    triton.warm_up(SIMULATED_ARCH)
    with multiprocessing.get_context("fork").Pool(processes) as pool:
        finished = pool.imap_unordered(functools.partial(_run_job, device), jobs)
        for _ in jobs:
            try:
                outcomes, hardware = finished.next(max(0, deadline - time.monotonic()))
            except multiprocessing.TimeoutError:
                return click.echo("The time is over.")
            except Exception as error:  # the other jobs' results are still worth having
                click.echo(f"A job failed: {error!r}")
                continue
            yield from ((form, outcome, hardware) for form, outcome in outcomes)
            if hardware is None:
                return click.echo(f"The GPU failed at {outcomes[-1][0].name}.")


@click.command()
@click.option("--record", type=Path, help="Runs on the GPU, and writes the recording to this file.")
@click.option("--missing", is_flag=True, help="Records only the forms that the recording lacks.")
@click.option("--only", default="", help="A regular expression for the names of the forms.")
@click.option("--seconds", default=86400, help="Stops after this time.")
@click.option("-j", "processes", default=len(os.sched_getaffinity(0)))
@click.option("-v", "verbose", is_flag=True, help="Also lists the forms that do not compile.")
def main(record, missing, only, seconds, processes, verbose):
    recorded = results.load(RECORDING) if RECORDING.exists() and (missing or not record) else {}
    forms = [
        f for f in running.all_forms() if re.search(only, f.name) and not (missing and f.name in recorded)
    ]
    counts, gpu = collections.defaultdict(collections.Counter), None
    for form, outcome, hardware in _outcomes(forms, "cuda" if record else "cpu", processes, seconds):
        count, problem, gpu = counts[form.family], outcome.error, hardware or gpu
        count.update(tried=1, compile=int(bool(outcome.ptx)), run=int(not problem))
        if record and not problem:
            recorded[form.name] = outcome.result
        elif form.name in recorded and not problem:
            problem = results.difference(outcome.result, recorded[form.name], outcome.ptx)
            count.update(recorded=1, agree=int(not problem))
        if problem and (outcome.ptx or verbose):
            click.echo(f"{form.name}\n    {'' if outcome.ptx else 'rejected: '}{' '.join(problem.split())}")
    if record:
        results.save(record, recorded, gpu)
    counts["all"] = sum(counts.values(), collections.Counter())
    columns = ("tried", "compile", "run", "recorded", "agree")
    rows = [(family, *(count[column] for column in columns)) for family, count in counts.items()]
    click.echo(tabulate(rows, (f"of {len(forms)} forms", *columns), "github"))


if __name__ == "__main__":
    main()
