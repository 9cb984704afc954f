"""Run `dirgeo qualify` from a checkout that is not installed, with its results in benchmarks/results."""

import sys
from pathlib import Path

from megatron_ext.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["qualify", "--output", str(Path(__file__).with_name("results")), *sys.argv[1:]]))
