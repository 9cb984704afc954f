"""`deepspeed --module megatron_ext.training`: the launch script, for an installation with no checkout."""

from . import main

if __name__ == "__main__":
    main()
