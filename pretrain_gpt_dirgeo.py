"""Pretrain a GPT with parallel removal.

It takes Megatron's flags and `--dirgeo-site`; see docs/how-to/training.md.
"""

from megatron_ext.training import main

if __name__ == "__main__":
    main()
