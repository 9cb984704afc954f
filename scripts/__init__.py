"""Scripts for working on dirgeo."""
