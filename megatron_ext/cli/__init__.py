"""The `dirgeo` command: one small module a subcommand."""
