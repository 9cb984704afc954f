"""Follow each arm's gain over several sizes, and forecast it for a larger one."""
