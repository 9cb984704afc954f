#!/usr/bin/env bash
# Export the latest checkpoint of the run in OUTPUT_DIR, and score it. Every job ends with this.
# shellcheck source=examples/recipes/environment.sh
source "$(dirname -- "$0")/../recipes/environment.sh"

[[ ${OUTPUT_DIR:-} ]] || fail "Set OUTPUT_DIR to the folder of a run."
declare -a export_flags eval_flags
split_words export_flags "${EXPORT_FLAGS:-}"
split_words eval_flags "${EVAL_FLAGS:-}"
use_dirgeo
trap 'note "The checkpoint is safe. To go on: OUTPUT_DIR=$(quote "$OUTPUT_DIR") $(quote "$0")"' ERR

# A scheduler's variables would make the evaluation wait for ranks that do not exist.
unset RANK LOCAL_RANK WORLD_SIZE
# Scores of an earlier export must never lie beside a newer one.
rm -f -- "$OUTPUT_DIR/zero-shot.json"
dirgeo export "$OUTPUT_DIR/checkpoints" "$OUTPUT_DIR/hf" --overwrite "${export_flags[@]}"
dirgeo eval "$OUTPUT_DIR/hf" --output "$OUTPUT_DIR/zero-shot.json" "${eval_flags[@]}"
