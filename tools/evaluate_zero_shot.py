#!/usr/bin/env python
"""`dirgeo eval`, as a script beside the other tools."""

import sys

from megatron_ext.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
