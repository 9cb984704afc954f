#!/usr/bin/env bash
# The paper's 2.7B model, on FineWeb. Extra arguments are Megatron's flags.
# shellcheck source=examples/recipes/common.sh
source "$(dirname -- "$0")/common.sh"

launch "${MODEL[@]}" --num-layers 32 --num-attention-heads 20 --hidden-size 2560 \
  "${LONG_RUN[@]}" --lr 3e-4 --min-lr 3e-5 "$@"
