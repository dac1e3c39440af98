"""Python runs this as it starts, in a command that mutkern has launched. That may be any Python at all."""

import importlib.machinery
import importlib.util
import json
import os
import sys


def _set_the_stage() -> None:
    version, path, plan = json.loads(os.environ["MUTKERN_TRIAL"])
    if list(sys.version_info[:2]) == version:
        sys.path += [entry for entry in path if entry not in sys.path]
        from mutkern.library.command import attend

        attend(plan)


def _run_the_one_that_this_hides() -> None:
    others = [entry for entry in sys.path if not __file__.startswith(entry + os.sep + "sitecustomize")]
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize", others)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_run_the_one_that_this_hides()
if "MUTKERN_TRIAL" in os.environ:
    _set_the_stage()
