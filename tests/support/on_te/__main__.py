"""The command line: install Transformer Engine, then run a script or a module as `python` would."""

import runpy
import sys
from pathlib import Path

from tests.support import on_te
from tests.support.on_te.releases import DownloadError, chosen_release


def main():
    # The deepspeed launcher puts --local_rank first, where the script's name should be.
    from_launcher = [sys.argv.pop(1)] if sys.argv[1:] and sys.argv[1].startswith("--local_rank=") else []
    as_module = sys.argv[1:2] == ["-m"]
    words = sys.argv[1 + as_module :]
    if not words or words[0].startswith("-"):
        sys.exit(on_te.__doc__)

    from tests.support.on_te.install import install

    try:
        install(chosen_release())
    except DownloadError as error:
        sys.exit(str(error))
    sys.argv = [words[0], *from_launcher, *words[1:]]
    if as_module:
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, str(Path(words[0]).resolve().parent))
        runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    main()
