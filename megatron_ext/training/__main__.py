"""Run the launch script without a checkout: `deepspeed --module megatron_ext.training`."""

from . import main

if __name__ == "__main__":
    main()
