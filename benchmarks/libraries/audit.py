"""Audits each drawn file in the simulator, by the smallest cases of its own tests.

python benchmarks/libraries/audit.py LIBRARIES drawn.json OUT [NUMBER...]
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import click
import psutil

SAMPLE, CPU_SECONDS = 2, 300


def run_within_limit(command: list[str], root: Path, environment: dict[str, str], log: Path) -> int | None:
    """Returns the exit code, or None after the limit. That is on CPU time, so other work does not matter."""
    with log.open("w") as output:
        process = psutil.Popen(command, cwd=root, env=environment, stdout=output, stderr=subprocess.STDOUT)
    seconds: dict[int, float] = {}
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            seconds |= {member.pid: sum(member.cpu_times()[:2]) for member in family}
            if sum(seconds.values()) > CPU_SECONDS:
                for member in family:
                    member.kill()
                return None
        time.sleep(1)
    return int(process.returncode)


@click.command(help=__doc__)
@click.argument("libraries", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("drawn", type=click.Path(exists=True, path_type=Path))
@click.argument("out", type=click.Path(resolve_path=True, path_type=Path))
@click.argument("numbers", type=int, nargs=-1)
def main(libraries: Path, drawn: Path, out: Path, numbers: tuple[int, ...]) -> None:
    files = json.loads(drawn.read_text())
    out.mkdir(parents=True, exist_ok=True)
    for number in numbers or range(len(files)):
        file, started = files[number], time.monotonic()
        root, log = libraries / file["library"], out / f"{number}.log"
        folders = [os.environ.get("PYTHONPATH", ""), str(Path(__file__).parent.resolve()), str(root / "src")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders), "WORDS": " ".join(file["words"])}
        command = [sys.executable, "-m", "mutkern", "audit", file["tests"], "--mutate", file["file"]]
        command += [
            "--device",
            "cpu",
            "-j",
            "1",
            "--sample",
            str(SAMPLE),
            "--no-explain",
            "--variations",
            "0",
        ]
        command += ["--out", str(out / str(number)), "--", "-p", "smallest_cases"]
        code = run_within_limit(command, root, environment, log)
        if code == 4 and (test := re.search(r"^error: (\S+?)(\[.*)? cannot be run", log.read_text(), re.M)):
            click.echo(f"{number}: leaving out {test[1]}")
            code = run_within_limit(command, root, environment | {"LEFT_OUT": test[1]}, log)
        outcome = "time limit" if code is None else f"exit {code}"
        reason = "".join(re.findall("^error: .*", log.read_text(), re.MULTILINE))
        seconds = time.monotonic() - started
        click.echo(f"{number} {file['library']} {file['file']}: {outcome}, {seconds:.0f} s. {reason}")


if __name__ == "__main__":
    main()
