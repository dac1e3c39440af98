"""Runs `mutkern verify` on a drawn sample, with one pool of workers for both repositories.

    python benchmarks/solutions/judge.py FOLDER SAMPLE.csv OUT

FOLDER is as for draw.py. OUT gets verify.json and the reproducers. A second run resumes the first.
"""

import argparse
import csv
import os
from pathlib import Path

from mutkern.api.common import workers
from mutkern.api.verify import FILE, environment_of, judge_entries
from mutkern.audit.resume_log import ResumeLog
from mutkern.files import write_json
from mutkern.report.schema import to_json
from mutkern.report.schema.verification import Verification
from mutkern.verification.intake import read_entries
from mutkern.verification.task import Rules


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("folder", "sample", "out"):
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--timeout", type=float, default=Rules.timeout)
    arguments = parser.parse_args()
    rows = list(csv.DictReader(arguments.sample.read_text("utf-8").splitlines()))
    arguments.out.mkdir(parents=True, exist_ok=True)
    os.chdir(arguments.folder)
    with (
        workers("auto", arguments.jobs, None) as (target, pool),
        ResumeLog(arguments.out).open({}, True) as log,
    ):
        entries = [entry for row in rows for entry in read_entries(row["solution"], None, row["problem"])]
        environment = environment_of(target, pool)
        results = judge_entries(entries, Rules(timeout=arguments.timeout), target, pool, log, arguments.out)
    write_json(arguments.out / FILE, to_json(Verification(environment=environment, results=results)))


if __name__ == "__main__":
    main()
