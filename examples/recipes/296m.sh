#!/usr/bin/env bash
# The paper's 296M model, on OpenWebText. Extra arguments are Megatron's flags.
# shellcheck source=examples/recipes/common.sh
source "$(dirname -- "$0")/common.sh"

launch "${MODEL[@]}" --num-layers 14 --num-attention-heads 16 --hidden-size 1024 "${SHORT_RUN[@]}" "$@"
