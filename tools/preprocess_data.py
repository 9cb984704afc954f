#!/usr/bin/env python
"""`dirgeo preprocess`, under the name that Megatron's own tool has."""

import sys

from megatron_ext.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["preprocess", *sys.argv[1:]]))
