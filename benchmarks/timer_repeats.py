"""Audits each given timer five times with the real command, and shows whether its statuses agree.

python benchmarks/timer_repeats.py do_bench gpu_mode
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

AUDITS = 5


def audit(timer: str) -> tuple[dict[str, str], float]:
    with tempfile.TemporaryDirectory() as out:
        start, words = time.monotonic(), [sys.executable, "-m", "mutkern", "audit-timer", timer, "--out", out]
        subprocess.run(words, check=True, stdout=subprocess.DEVNULL)
        seconds, (found,) = (
            time.monotonic() - start,
            json.loads(Path(out, "timers.json").read_text())["timers"],
        )
    return {probe["name"]: probe["status"] for probe in found["probes"]} | {"cache": found["cache"]}, seconds


if __name__ == "__main__":
    for timer in sys.argv[1:]:
        results, seconds = zip(*(audit(timer) for _ in range(AUDITS)), strict=True)
        statuses = {name: [result.get(name) for result in results] for result in results for name in result}
        differing = {name: own for name, own in statuses.items() if len(set(own)) > 1}
        times = f"{min(seconds):.0f} to {max(seconds):.0f} s"
        print(
            f"{timer}: {len(statuses) - len(differing)} of {len(statuses)} statuses agree, in {times}",
            differing,
        )
