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
dirgeo export "$OUTPUT_DIR/checkpoints" "$OUTPUT_DIR/hf" --overwrite "${export_flags[@]}"
# An earlier export's scores are kept, under a name that does not pass them off as the new one's.
# Any other file of this name stays where it is, and `dirgeo eval` then refuses to replace it.
scores=$OUTPUT_DIR/zero-shot.json
if grep -qs '"format": "dirgeo-evaluation"' -- "$scores"; then
  number=1
  while [[ -e $OUTPUT_DIR/zero-shot.earlier-$number.json ]]; do number=$((number + 1)); done
  earlier=$OUTPUT_DIR/zero-shot.earlier-$number.json
  mv -- "$scores" "$earlier"
  note "The scores of the earlier export are now in $earlier."
fi
dirgeo eval "$OUTPUT_DIR/hf" --output "$scores" "${eval_flags[@]}"
