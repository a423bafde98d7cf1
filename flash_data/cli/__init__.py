"""The command `flash-data`. Each subcommand is a module with `run(args) -> Report`."""
