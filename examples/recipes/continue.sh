#!/usr/bin/env bash
# Continued pretraining of the model that `dirgeo import` wrote to PRETRAINED. The paper has no such run:
# the schedule is a cautious start. Extra arguments are Megatron's flags.
# shellcheck source=examples/recipes/common.sh
source "$(dirname -- "$0")/common.sh"

[[ -f ${PRETRAINED:-}/flags.txt ]] || fail "Set PRETRAINED to the folder that 'dirgeo import HF_MODEL FOLDER' made."
# xargs undoes the quoting, and runs nothing that the file holds.
mapfile -d '' model < <(xargs printf '%s\0' <"$PRETRAINED/flags.txt")
wait $! || fail "$PRETRAINED/flags.txt is damaged. Import the model again."

context=$CONTEXT
if [[ ${model[*]} =~ --max-position-embeddings\ ([0-9]+) ]] && ((BASH_REMATCH[1] < context)); then
  context=${BASH_REMATCH[1]}
fi
# The file names the folder where it was made, and it may have moved since.
model+=(--pretrained-checkpoint "$PRETRAINED")
if [[ -d $PRETRAINED/release/tokenizer ]]; then
  model+=(--tokenizer-model "${TOKENIZER:=$PRETRAINED/release/tokenizer}")
fi

# The default is the edit that a trained model takes best: docs/how-to/branching.md has the measurement.
if [[ -z ${SITE:-} && ! " $* " =~ \ --dirgeo-(site|scope|layers|parallel-scale|perp-scale)[\ =] ]]; then
  EDIT=(--dirgeo-site value-exclude-self --dirgeo-scope joint --dirgeo-layers 1:)
  # A run that has begun keeps its edit, which may be an earlier release's default.
  [[ ! -e ${OUTPUT_DIR:-}/checkpoints/latest_checkpointed_iteration.txt ]] || EDIT=()
fi

launch "${model[@]}" --seq-length "$context" "${SHORT_RUN[@]}" --lr 5e-5 --min-lr 5e-6 --dirgeo-ramp-steps 500 "$@"
