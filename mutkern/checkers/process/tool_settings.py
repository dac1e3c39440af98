"""Sets up the tools that a checker uses, so that they write nothing of the user's and hide no launch."""

import os
from pathlib import Path

from triton import knobs

from mutkern import cache
from mutkern.checkers.process.import_cache import bytecode_folder
from mutkern.nvcc.build import JIT_CACHES

_CACHES = ("TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", *JIT_CACHES)


def tool_caches() -> dict[str, str]:
    return {name: str(cache.place("tools", name.removesuffix("_DIR").lower())) for name in _CACHES}


def set_up_tools(folder: Path) -> None:
    os.environ.update(tool_caches())
    os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = str(folder / "hypothesis")
    os.environ["PYTHONPYCACHEPREFIX"] = bytecode_folder()
    # Code that torch compiles launches its kernels past Triton's front end. The interpreter hides faults.
    os.environ["TORCHDYNAMO_DISABLE"] = os.environ["TORCH_COMPILE_DISABLE"] = "1"
    knobs.runtime.interpret = False
