#!/usr/bin/env python
"""`dirgeo export`, as a script."""

import sys

from megatron_ext.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))
