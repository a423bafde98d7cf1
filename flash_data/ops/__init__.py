"""The ops that photos, camera windows and event frames share."""
