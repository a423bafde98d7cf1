"""What photos, camera windows and event frames share: ops, recipes, the adapter and the painter."""
