#!/usr/bin/env bash
# The paper's 1.4B model, on FineWeb. Extra arguments are Megatron's flags.
# shellcheck source=examples/recipes/common.sh
source "$(dirname -- "$0")/common.sh"

launch "${MODEL[@]}" --num-layers 24 --num-attention-heads 16 --hidden-size 2048 \
  "${LONG_RUN[@]}" --lr 4e-4 --min-lr 4e-5 "$@"
