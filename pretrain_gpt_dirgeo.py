"""Pretrain a GPT with parallel removal. Takes Megatron's flags and `--dirgeo-site`; see docs/training.md."""

from megatron_ext.training import main

if __name__ == "__main__":
    main()
