"""The reward functions, called as TRL and verl call them."""

import concurrent.futures
import dataclasses
import importlib.util
import multiprocessing
import pickle
import re

import pytest
from conftest import SOFTMAX, is_running, wait_until

import mutkern
import mutkern.reward
from mutkern.api.rewarding import stop_workers
from mutkern.reward import Reward, compute_score
from mutkern.verification.intake import DEFINES_KERNEL
from mutkern.verification.replies import code_in

OPTIONS = {"device": "cpu", "jobs": 2, "budget": 4}
RIGHT = (SOFTMAX / "row.py").read_text()
WRONG = RIGHT.replace("return y", "return y * 1.01")
PLAIN = "import torch\n\ndef kernel(x):\n    return x.softmax(-1)\n"
OLDER = PLAIN.replace("-1", "0")
RELU = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x)

size = 512

def get_inputs():
    return [torch.rand(size)]

def get_init_inputs():
    return []
"""
SOLUTION = """
import torch, triton, triton.language as tl

@triton.jit
def relu(x, y, n):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(y + i, tl.maximum(tl.load(x + i, mask=i < n), 0.0), mask=i < n)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        relu[(triton.cdiv(len(x), 128),)](x, y, len(x))
        return y
"""


@pytest.fixture(scope="module", autouse=True)
def without_lasting_workers():
    yield
    stop_workers()


def fenced(code):
    return f"Here it is:\n```python\n{code}```\nDone."


@pytest.mark.parametrize(
    "reply",
    [
        PLAIN,
        fenced(PLAIN),
        fenced(PLAIN).replace("\n", "\r\n"),
        fenced(OLDER) + "\n" + fenced(PLAIN) + "\n```python\nprint(kernel(x))\n```",
        f"<think>{fenced(OLDER)}</think>{fenced(PLAIN)}",
        f"the prompt opened it {fenced(OLDER)}</think>\n{PLAIN}",
        f"<answer>```python\n{PLAIN.rstrip()}```</answer>",
        f"<answer>\n{PLAIN}</answer>",
        f"Like this: ```Python\n{PLAIN}",
        f"~~~\n{PLAIN}~~~",
        "1. The code:\n   ```py\n" + "".join(f"   {line}\n" for line in PLAIN.splitlines()) + "   ```",
        "```sh\nls\n```\n```python\nimport torch\n```\nThen:\n```python\n\n"
        + PLAIN.partition("\n\n")[2]
        + "```",
        [{"role": "assistant", "content": fenced(PLAIN)}, {"role": "tool", "content": fenced(OLDER)}],
        [{"role": "assistant", "content": [{"type": "text", "text": fenced(PLAIN)}]}],
    ],
)
def test_the_code_is_found_in_a_reply(reply):
    assert code_in(reply, DEFINES_KERNEL).split() == PLAIN.split()


def test_a_fence_in_a_docstring_does_not_end_the_code():
    code = PLAIN.replace(
        "    return", '    """Use it so:\n    ```\n    kernel(x)\n    ```\n    """\n    return'
    )
    assert (
        code_in(fenced(code), DEFINES_KERNEL).strip() == code_in(code, DEFINES_KERNEL).strip() == code.strip()
    )


@pytest.mark.parametrize(
    "reply", ["", "I cannot.", f"<think>{fenced(PLAIN)}", f"<think>{fenced(PLAIN)}</think>No."]
)
def test_code_in_the_reasoning_is_no_answer(reply):
    assert code_in(reply, DEFINES_KERNEL) is None


def test_trl_gets_a_score_for_each_completion_and_none_only_if_the_machine_failed():
    short_of_memory = "def kernel(x):\n    raise MemoryError\n"
    replies = {
        RIGHT: 1.0,
        WRONG: -0.5,
        PLAIN: -0.5,
        RIGHT.replace("tl.exp(", "tl.power("): -1.0,
        RIGHT.replace("def kernel(x):", "def kernel(x)"): -1.0,
        "import absent\n" + RIGHT: -1.0,
        "I give up.": -1.0,
        short_of_memory: None,
    }
    completions = [[{"role": "assistant", "content": fenced(code)}] for code in [*replies, RIGHT]]
    reward = pickle.loads(pickle.dumps(Reward(wrong=-0.5, broken=-1, column="task", **OPTIONS)))
    others = {"prompts": [""] * 9, "completion_ids": [[0]] * 9, "trainer_state": None, "timeout": [0] * 9}
    scores = reward(completions=completions, task=[str(SOFTMAX)] * 8 + [None], **others)
    assert scores == [*replies.values(), None]
    assert reward.__name__ == "mutkern"
    (plain,) = dataclasses.replace(reward, require_kernel=False).judge([PLAIN], SOFTMAX)
    assert plain["score"] == 1


def test_the_message_says_what_to_fix():
    replies = [WRONG, PLAIN, RIGHT.replace("return y", "return z"), "No."]
    wrong, plain, raises, empty = (result["message"] for result in Reward(**OPTIONS).judge(replies, SOFTMAX))
    expected, actual = map(float, re.search(r"y\[.*\] should be (\S+), and is (\S+)\.", wrong).groups())
    assert actual == pytest.approx(1.01 * expected, 1e-5)
    assert "launches no kernel" in plain
    assert "candidate.py:19: NameError: name 'z' is not defined" in raises
    assert "no code that defines kernel" in empty


def test_verl_loads_the_file_and_calls_it_from_threads():
    spec = importlib.util.spec_from_file_location("custom_module", mutkern.reward.__file__)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))

    def score(code):
        given = {
            "data_source": "kernels",
            "solution_str": fenced(code),
            "ground_truth": RELU,
            "extra_info": {},
        }
        return module.compute_score(**given, reward_router_address=None, **OPTIONS | {"budget": 8})

    with concurrent.futures.ThreadPoolExecutor() as threads:
        right, identity = threads.map(score, [SOLUTION, SOLUTION.replace(", 0.0)", ", -1e30)")])
    assert (right["score"], right["verdict"], right["judged"]) == (1, "passed", True)
    assert (identity["score"], identity["verdict"]) == (0, "wrong")


def test_a_slow_reply_does_not_delay_that_of_another_thread(tmp_path):
    started, released = tmp_path / "started", tmp_path / "released"
    waits = f"import os, time\nopen({str(started)!r}, 'w')\n"
    waits += f"while not os.path.exists({str(released)!r}): time.sleep(0.1)\n"
    with concurrent.futures.ThreadPoolExecutor() as threads:
        slow = threads.submit(compute_score, "", waits + RIGHT, SOFTMAX, **OPTIONS)
        wait_until(started.exists)
        assert compute_score("", WRONG, SOFTMAX, **OPTIONS)["verdict"] == "wrong"
        assert not slow.done()
        released.touch()
        assert slow.result()["score"] == 1


def test_a_reply_that_hangs_is_killed_and_is_the_models_failure(tmp_path):
    log = tmp_path / "pid"
    hangs = (
        f"import os, time\nprint(os.getpid(), file=open({str(log)!r}, 'w'), flush=True)\ntime.sleep(999)\n"
    )
    result = compute_score("", hangs + PLAIN, SOFTMAX, timeout=3, broken=-1, **OPTIONS)
    assert (result["score"], result["judged"]) == (-1, True)
    assert "does not end within 3 s" in result["message"]
    wait_until(lambda: not is_running(int(log.read_text())))


def worker_of_a_call():
    (result,) = Reward(**OPTIONS).judge(
        ["import os\ndef kernel(x):\n    raise ValueError(os.getpid())"], SOFTMAX
    )
    return int(result["detail"].rpartition(" ")[2])


def test_workers_last_between_calls():
    assert len(workers := {worker_of_a_call() for _ in range(3)}) <= 2
    stop_workers()
    assert not any(map(is_running, workers))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_has_workers_of_its_own():
    ours = worker_of_a_call()
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as processes:
        theirs = processes.submit(worker_of_a_call).result()
    wait_until(lambda: not is_running(theirs))
    assert is_running(ours) and ours != theirs
    assert compute_score("", RIGHT, SOFTMAX, **OPTIONS)["score"] == 1


def test_a_mistake_in_the_set_up_is_raised_and_not_scored():
    assert "no code" in compute_score("", "", "core/softmax", **OPTIONS)["message"]
    for problem, cause in (("absent.py", "no such file"), ("serving", "several problems")):
        with pytest.raises(mutkern.MutkernError, match=cause):
            compute_score("", PLAIN, problem, **OPTIONS)
    with pytest.raises(mutkern.MutkernError, match=r"no column 'reference'.* there are: code"):
        Reward()([PLAIN], code=[RELU])
    with pytest.raises(mutkern.MutkernError, match="unknown device"):
        compute_score("", PLAIN, SOFTMAX, device="tpu")
