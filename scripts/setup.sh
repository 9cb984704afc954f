#!/usr/bin/env bash
# Make .venv with the pinned versions. Needs only some python3 with venv, or uv.
set -euo pipefail
cd "$(dirname "$0")/.."

# uv installs several times faster than pip, and finds or fetches the Python that .python-version names.
uv=$(command -v uv || true)
if [ -z "$uv" ] || ! "$uv" --version >/dev/null 2>&1; then
  uv=.uv/bin/uv
  # A pyenv shim fails here if it lacks that Python, so the system's own comes second.
  for python in python3 /usr/bin/python3; do
    [ -x "$uv" ] && break
    { "$python" -m venv --clear .uv && .uv/bin/python -m pip install --quiet uv; } || true
  done
  if [ ! -x "$uv" ]; then
    echo "Cannot install uv. Install it, or python3 with its venv module (Debian: python3-venv)." >&2
    exit 1
  fi
fi

[ -x .venv/bin/python ] || "$uv" venv --clear .venv || "$uv" venv --clear --python '>=3.12' .venv
# Without bytecode, importing Megatron takes a minute.
"$uv" pip install --python .venv --compile-bytecode --constraints constraints.txt --editable '.[dev]'
