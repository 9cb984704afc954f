"""Say what a checkpoint, a run, an A/B, an export or token files hold, without loading any of them."""
