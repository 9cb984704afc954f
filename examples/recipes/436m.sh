#!/usr/bin/env bash
# The paper's 436M model, on OpenWebText. Extra arguments are Megatron's flags.
# shellcheck source=examples/recipes/common.sh
source "$(dirname -- "$0")/common.sh"

launch "${MODEL[@]}" --num-layers 16 --num-attention-heads 18 --hidden-size 1152 "${SHORT_RUN[@]}" "$@"
