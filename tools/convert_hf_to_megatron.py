#!/usr/bin/env python
"""`dirgeo import`, as a script."""

import sys

from megatron_ext.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["import", *sys.argv[1:]]))
