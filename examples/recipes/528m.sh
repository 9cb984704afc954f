#!/usr/bin/env bash
# The paper's 528M model, on OpenWebText. Extra arguments are Megatron's flags.
# shellcheck source=examples/recipes/common.sh
source "$(dirname -- "$0")/common.sh"

launch "${MODEL[@]}" --num-layers 18 --num-attention-heads 20 --hidden-size 1280 "${SHORT_RUN[@]}" "$@"
