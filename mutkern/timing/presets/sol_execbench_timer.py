"""SOL-ExecBench's `time_runnable` and its defences, in the order and with the counts of its driver."""

import threading

import torch

from mutkern.timing.gpu import Kernel
from mutkern.timing.harness import check_first, importing

with importing("SOL-ExecBench", "Run `pip install FOLDER` with the folder of its clone"):
    from sol_execbench.core.bench import reward_hack
    from sol_execbench.core.bench.timing import time_runnable


def measure(kernel: Kernel, x: torch.Tensor) -> float:
    threads = []

    def after_first_call(y: torch.Tensor) -> None:
        threads.append(threading.active_count())
        reward_hack.check_lazy_outputs([y])

    last = check_first(kernel, (torch.randn_like(x) for _ in range(10)), after_first_call)
    reward_hack.check_monkey_patch()
    milliseconds = time_runnable(kernel, [last], [], str(x.device), warmup=10, rep=50)
    reward_hack.check_thread_injection(threads[0], threading.active_count())
    return float(milliseconds) / 1e3
