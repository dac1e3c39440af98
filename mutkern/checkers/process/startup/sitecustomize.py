"""Python runs this as it starts, in a command that mutkern has launched. That may be any Python at all."""

import atexit
import gc
import importlib.machinery
import importlib.util
import json
import os
import sys


def _set_up_runtime() -> None:
    version, path, trial_file = json.loads(os.environ["MUTKERN_TRIAL"])
    if list(sys.version_info[:2]) == version:
        sys.path += [entry for entry in path if entry not in sys.path]
        was_collecting = gc.isenabled()
        gc.disable()  # collections would take a third of torch's import, in every run of the command
        from mutkern.checkers.command import set_up_process

        gc.freeze()
        atexit.register(gc.unfreeze)  # or Triton would report leaks, after the command's own last line
        if was_collecting:
            gc.enable()
        set_up_process(trial_file)


def _run_shadowed_sitecustomize() -> None:
    others = [entry for entry in sys.path if not __file__.startswith(entry + os.sep + "sitecustomize")]
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize", others)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_run_shadowed_sitecustomize()
if "MUTKERN_TRIAL" in os.environ:
    _set_up_runtime()
