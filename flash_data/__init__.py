"""A fast, exact PyTorch Lightning DataModule. Each name is imported when it is first used."""

import sys as _sys

import lazy_loader as _lazy_loader

from flash_data.domains import register_domains as _register_domains
from flash_data.support.released import ReleasedNames as _ReleasedNames

__version__ = "0.1.0"
_sys.meta_path.insert(0, _ReleasedNames())
_register_domains()
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)  # reads __init__.pyi
