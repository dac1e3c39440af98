"""The meaning of each instruction, a module for each group."""

import importlib
import pkgutil

# Importing a module registers its definitions, so a new module needs no entry here.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
