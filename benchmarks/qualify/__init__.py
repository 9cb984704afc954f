"""Check a GPU and its libraries before a run spends money on them. See docs/how-to/qualify.md."""
