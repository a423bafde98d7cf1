"""Convert a data set once, and read it fast: packs, and FFCV's .beton files."""

import lazy_loader as _lazy_loader

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)  # reads __init__.pyi
