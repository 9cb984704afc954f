"""Let other libraries run on a machine that has no GPU. None of this applies where there is one."""
