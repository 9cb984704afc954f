#!/usr/bin/env bash
# Prove on a CPU that the bundle is enough. A fresh clone runs with no network, no pip and no compiler, on a
# Python that has only torch, Triton, transformers and what they require. Run it as `make test-bundle`.
# QUALIFY_ARGS adds flags to its run of qualify, such as `--ranks 2` or `--stages doctor`.
set -euo pipefail
cd "$(dirname "$0")/.."

environment=$(realpath -m "${OFFLINE_ENV:-.venv-offline}")
[ -x "$environment/bin/python" ] || "$UV" venv --python 3.12 "$environment"
"$UV" pip install --python "$environment" --exact --compile-bytecode \
  'torch==2.11.0' 'triton==3.6.*' 'transformers==5.17.*'

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
git clone --quiet . "$scratch/dirgeo"
cp -r bundle "$scratch/dirgeo"
cd "$scratch/dirgeo"

offline() {
  unshare --net --map-root-user sh -c 'ip link set lo up && exec "$@"' offline \
    env -i HOME="$scratch" PATH="$environment/bin" "$@"
}

if compgen -G 'bundle/transformer_engine-*.zip' >/dev/null; then
  offline python3 bundle/run.py -m scripts.check_bundled_te
  offline python3 bundle/run.py -m pytest -m slow --quiet tests/stand_ins/test_real_extension.py
fi
offline "$(command -v make)" qualify ARGS="--minutes 60 ${QUALIFY_ARGS:-}"
# The GPU cases are collected and skip. The rest of the folder runs.
offline python3 bundle/run.py -m pytest -m '' --quiet -r fE tests/gpu
