"""One module per `dirgeo` command."""
