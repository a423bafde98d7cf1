"""Turns the transforms that users already have into our ops. `recipe.py` is the way in."""

from flash_data.ops.during import During

# Importing these fills the table of translators.
from flash_data.vision.recipes import detection, timm_steps, torchvision_steps  # noqa: F401
from flash_data.vision.recipes.recipe import Recipe, state_after
from flash_data.vision.recipes.table import translates

__all__ = ["During", "Recipe", "state_after", "translates"]
