"""Stops `triton.autotune` from timing configurations, so that a variant runs with its original's choice."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources

from mutkern import monkeypatches
from mutkern.patching import patched

_tuned = weakref.WeakKeyDictionary[Any, set[str]]()  # the keys for which each autotuner has had its trial run
_kept = weakref.WeakKeyDictionary[Any, dict[str, Any]]()  # the configuration that it chose anew for each key

# The chosen configuration, by kernel and then by the arguments that it was tuned for.
Choices = Mapping[str, Mapping[str, str]]


@contextlib.contextmanager
def frozen(
    choices: Choices | None = None,
    on_choice: Callable[[str, str, str], None] = lambda kernel, key, config: None,
    is_timed: Callable[[Any], bool] = lambda tuner: False,
    with_trial_run: bool = False,
    chooses_anew: bool = False,
) -> Iterator[None]:
    """A context in which an autotuned kernel uses its configuration from `choices`.

    A kernel that is not listed uses its first configuration that compiles and fits, unless `is_timed` says to
    tune it as usual. `on_choice` is told each choice.

    Tuning runs a kernel on the caller's tensors, which harms any that it accumulates into or updates unless
    they are reset. `with_trial_run` keeps that effect: the first call for each key launches twice.

    With `chooses_anew`, `choices` is ignored, and the first choice for a key is kept as Triton keeps it.
    """

    def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if len(tuner.configs) == 1:
            return _run(tuner, *args, **kwargs)
        kernel, key = f"{tuner.base_fn.__module__}.{tuner.base_fn.__name__}", _key(tuner, args, kwargs)
        if is_timed(tuner):
            result = _run(tuner, *args, **kwargs)
        elif chooses_anew:
            tuner.nargs, kept = dict(zip(tuner.arg_names, args, strict=False)), _kept.setdefault(tuner, {})
            configs = [kept[key]] if key in kept else tuner.prune_configs(kwargs)
            result = _run_first_that_fits(tuner, configs, args, kwargs)
            kept[key] = tuner.best_config
        else:
            tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
            configs = tuner.prune_configs(kwargs)
            known = (choices or {}).get(kernel, {})
            # A variant's launch code may pass sizes that the original never did.
            wanted = [known[key]] if key in known else known.values()
            chosen = [config for config in configs if str(config) in wanted][:1]
            if with_trial_run and len(configs) > 1 and key not in _tuned.setdefault(tuner, set()):
                _tuned[tuner].add(key)
                _trial_run(tuner, chosen or configs, args, kwargs)
            result = _run_first_that_fits(tuner, chosen or configs, args, kwargs)
        on_choice(kernel, key, str(tuner.best_config))
        return result

    with monkeypatches.triton_autotuner(run):
        yield


def _run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    return type(tuner).run(tuner, *args, **kwargs)


def _trial_run(tuner: Any, configs: list[Any], args: Any, kwargs: Any) -> None:
    """Launches once between the hooks that apply `reset_to_zero` and `restore_value`, as tuning does."""
    named = dict(zip(tuner.arg_names, args, strict=False)) | kwargs | configs[0].all_kwargs()
    tuner.pre_hook(named)
    _run_first_that_fits(tuner, configs, args, kwargs)
    tuner.post_hook(named, exception=None)
    tuner.pre_hook(named, reset_only=True)


def _run_first_that_fits(tuner: Any, configs: list[Any], args: Any, kwargs: Any) -> Any:
    for config in configs[:-1]:
        too_large = contextlib.suppress(OutOfResources, CompileTimeAssertionFailure)
        with too_large, patched(tuner, configs=[config]):
            return _run(tuner, *args, **kwargs)
    with patched(tuner, configs=configs[-1:]):
        return _run(tuner, *args, **kwargs)


def _key(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    named = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
    dtypes = [named[name].dtype for name in tuner.arg_names if hasattr(named.get(name), "dtype")]
    return str([*(named.get(name) for name in tuner.keys), *dtypes])
