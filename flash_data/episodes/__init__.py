"""Robot episodes: windows of past and future steps. Needs the extra `episodes`."""

import lazy_loader as _lazy_loader

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)  # reads __init__.pyi
