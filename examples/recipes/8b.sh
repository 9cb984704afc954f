#!/usr/bin/env bash
# An 8B model with grouped queries, in the shape of Llama 3's layers. The paper has no such run, and we have not
# trained it: the schedule is a usual one for 420B tokens. Extra arguments are Megatron's flags.
# shellcheck source=examples/recipes/common.sh
source "$(dirname -- "$0")/common.sh"

launch "${MODEL[@]}" --num-layers 32 --num-attention-heads 32 --hidden-size 4096 --ffn-hidden-size 14336 \
  --group-query-attention --num-query-groups 8 --rotary-base 500000 --init-method-std 0.01 \
  --seq-length 8192 --max-position-embeddings 8192 --global-batch-size 512 --micro-batch-size 1 \
  "${LONG_RUN[@]}" --train-iters 100000 --lr 3e-4 --min-lr 3e-5 "$@"
