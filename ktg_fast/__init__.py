"""Train and search knowledge transfer graphs.

The public names are listed in `__init__.pyi` and load on first use, so importing the package does not import torch.
"""

import logging

import lazy_loader

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

logging.getLogger(__name__).addHandler(logging.NullHandler())
