"""List what has moved in another release of a library, among all that dirgeo imports, patches or assumes.

    python -m scripts.check_upgrade megatron-core==0.20.1
    python -m scripts.check_upgrade transformers                 # the newest release
    python -m scripts.check_upgrade deepspeed --source FOLDER    # a checkout

The release goes into a temporary folder, and is compared with the installed one. The exit status is 1 if
dirgeo needs a change. No model is trained, so the tests still have the last word.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from .probe import describe, silence
from .report import as_text, what_moved
from .uses import find_members, find_uses, source_files

LIBRARIES = {"megatron-core": "megatron", "deepspeed": "deepspeed", "transformers": "transformers"}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "check-upgrade",
        usage="make check-upgrade ARGS='PACKAGE[==VERSION] [--source FOLDER] [--json]'",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("release", type=Requirement, help="a package, with or without ==VERSION")
    parser.add_argument("--source", type=Path, help="the folder that holds the library's Python package")
    parser.add_argument("--json", action="store_true", help="print the lists as JSON")
    args = parser.parse_args(argv)
    package = canonicalize_name(args.release.name)
    if not (library := LIBRARIES.get(package)):
        parser.error(f"{package} is not one of {', '.join(LIBRARIES)}")
    if args.source and not (args.source / library).is_dir():
        parser.error(f"{args.source} has no folder {library}")

    files = source_files()
    uses = find_uses(library, files)
    # One process for each release, since both have the same module names.
    pool = ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), silence, max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as scratch, pool:
        installed = pool.submit(describe, package, library, uses, None)
        if not args.source and (failure := _install(args.release, scratch)):
            parser.exit(2, f"pip cannot install {args.release}: {failure}\n")
        folder = Path(args.source or scratch).resolve()
        new, old = pool.submit(describe, package, library, uses, folder).result(), installed.result()

    sections = what_moved(old, new, uses, find_members(files))
    if args.json:
        moved = [section._asdict() for section in sections]
        print(json.dumps({"installed": old.version, "checked": new.version, "moved": moved}, indent=2))
    else:
        names = {use.name for use in uses} - old.missing.keys()
        print(
            f"{package} {new.version} against the installed {old.version}: checked {len(names)} names", end=""
        )
        print(
            f" and {len(old.settings)} settings.",
            *as_text(sections) if sections else ["Nothing moved."],
            sep="\n",
        )
    return int(any(section.needs_a_change for section in sections))


def _install(release: Requirement, folder: str) -> str:
    """Return pip's complaint, if it has one."""
    # transformers refuses to import beside an older tokenizers. The others would bring a torch of their own.
    dependencies = [] if canonicalize_name(release.name) == "transformers" else ["--no-deps"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", *dependencies]
    run = subprocess.run([*pip, "--target", folder, str(release)], capture_output=True, text=True)
    return run.stderr.strip().rpartition("\n")[2] or "no reason given" if run.returncode else ""


if __name__ == "__main__":
    sys.exit(main())
