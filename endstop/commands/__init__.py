"""The subcommands of `endstop`, and their helpers."""
