"""Check a GPU and its libraries before a run spends money on them, for `dirgeo qualify`."""
