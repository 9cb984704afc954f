#!/usr/bin/env bash
# An A/B at the paper's three small sizes, with a forecast for a larger one.
# Usage: ladder.sh [OPTIONS OF dirgeo ab] [-- MEGATRON'S FLAGS]
# shellcheck source=examples/recipes/common.sh
source "$(dirname -- "$0")/common.sh"

options=()
while (($#)) && [[ $1 != -- ]]; do
  options+=("$1")
  shift
done
(($# == 0)) || shift
[[ ${OUTPUT_DIR:-} ]] || fail "Set OUTPUT_DIR to a folder for this ladder alone."
find_data
common_flags "$@"

# The paper trains all three for 4,000 steps, which spans less than twice the compute: too little for a trend.
# So the lengths are ours, at about 7, 12 and 20 tokens a parameter, and so are the rates.
run_or_print python -m megatron_ext.cli ab --output "$OUTPUT_DIR" \
  --size 296m="--num-layers 14 --num-attention-heads 16 --hidden-size 1024 --train-iters 4000 --lr 6e-4" \
  --size 436m="--num-layers 16 --num-attention-heads 18 --hidden-size 1152 --train-iters 10000 --lr 5.5e-4" \
  --size 528m="--num-layers 18 --num-attention-heads 20 --hidden-size 1280 --train-iters 20000 --lr 5e-4" \
  "${options[@]}" -- "${common[@]}" "${MODEL[@]}" "${SHORT_RUN[@]}" "$@"
