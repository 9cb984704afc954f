"""Run `dirgeo` as `python -m megatron_ext.cli`."""

import sys

from .main import main

if __name__ == "__main__":
    sys.exit(main())
