"""Each term's definition, in plain autograd, one to a file. A file that registers a loss needs no mention elsewhere."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
