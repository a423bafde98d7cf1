"""The command `flash-data`. Each subcommand is a function from its arguments to a Report."""
