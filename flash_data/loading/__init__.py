"""The Loader: who gets which sample when."""

from collections.abc import Callable
from types import ModuleType

# Gives the module that knows what a Trainer needs of a bare Loader. `domains` sets it.
trainer_rules: Callable[[], ModuleType]
