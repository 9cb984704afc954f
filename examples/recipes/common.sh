# shellcheck shell=bash
# shellcheck disable=SC2034  # the recipes use these arrays
# What the recipes share. A later flag overrides an earlier one; docs/how-to/recipes.md lists the variables.

# shellcheck source=examples/recipes/environment.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/environment.sh"

read -ra EDIT <<<"--dirgeo-site ${SITE:-value-full}"
CONTEXT=2048
# The paper names no norm, activation, positions or tokenizer. These are Llama's, so the export is a Llama.
MODEL=(
  --normalization RMSNorm --swiglu --disable-bias-linear --untie-embeddings-and-output-weights
  --position-embedding-type rope --max-position-embeddings "$CONTEXT"
)
# The paper's, for its two large runs. 256 sequences of 2,048 tokens are also its small runs' 524,288.
OPTIMIZATION=(
  --seq-length "$CONTEXT" --global-batch-size 256 --lr-decay-style cosine
  --adam-beta1 0.9 --adam-beta2 0.95 --weight-decay 0.1 --clip-grad 1.0
  --attention-dropout 0 --hidden-dropout 0
)
LONG_RUN=(
  --train-iters 200000 --lr-warmup-iters 2000
  --eval-interval 1000 --dirgeo-log-interval 1000 --save-interval 1000 --save-retain-interval 20000
)
# The paper gives the length alone; the warm-up and the rate are ours.
SHORT_RUN=(
  --train-iters 4000 --lr-warmup-iters 200 --lr 6e-4 --min-lr 6e-5
  --eval-interval 100 --dirgeo-log-interval 100 --save-interval 500 --save-retain-interval 2000
)

# Fills `data` from DATA_PATH: a prefix, or a folder of shards.
find_data() {
  local LC_ALL=C index prepared_with  # the order of the shards decides the order of the samples
  [[ ${DATA_PATH:-} ]] || fail "Set DATA_PATH to a folder from prepare-data.sh, or to the prefix of a .bin and .idx."
  data=(--data-path)
  if [[ ! -d $DATA_PATH || -e $DATA_PATH.idx ]]; then
    data+=("$DATA_PATH")
    return
  fi
  for index in "$DATA_PATH"/*.idx; do
    [[ -e ${index%.idx}.bin ]] || fail "DATA_PATH $DATA_PATH lacks $(basename -- "${index%.idx}").bin. Give a folder from prepare-data.sh."
    # Without weights Megatron reads each shard once, and a run longer than one epoch crashes near its end.
    data+=("$(($(wc -c <"${index%.idx}.bin")))" "${index%.idx}")
  done
  if [[ -e $DATA_PATH/$TOKENIZER_RECORD ]]; then
    prepared_with=$(<"$DATA_PATH/$TOKENIZER_RECORD")
    [[ ${TOKENIZER:=$prepared_with} == "$prepared_with" || $TOKENIZER -ef $prepared_with ]] ||
      fail "$DATA_PATH was tokenized with $prepared_with, and this run uses $TOKENIZER." \
        "Prepare the data again or, if the two are the same, set TOKENIZER=$(quote "$prepared_with")."
  fi
}

# Usage: common_flags FLAG... Fills `common` with what every run has, apart from its edit and its folders.
common_flags() {
  local sharding=()
  # Under --deepspeed the ZeRO engine does both, and Megatron has no flag that takes these back.
  [[ " $* " == *" --deepspeed "* ]] ||
    sharding=(--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather)
  common=(
    --seed "${SEED:-1337}" "${OPTIMIZATION[@]}" --bf16 --micro-batch-size 4 "${sharding[@]}"
    "${data[@]}" --split "995,5,0"
    --tokenizer-type HuggingFaceTokenizer --tokenizer-model "${TOKENIZER:-$DEFAULT_TOKENIZER}"
    --exit-signal-handler --log-timers-to-tensorboard --log-validation-ppl-to-tensorboard
    --log-interval 10 --log-throughput --eval-iters 10
  )
}

# Usage: run_or_print COMMAND...
run_or_print() {
  if is_on DRY_RUN; then
    quote "$@"
  else
    use_dirgeo
    exec "$@"
  fi
}

# Usage: launch FLAG...
launch() {
  local data=(--mock-data) common program output=${OUTPUT_DIR:-}
  if is_on COUNT_PARAMETERS; then
    program=(python "$ROOT/examples/recipes/count_parameters.py")
    : "${output:=unused}"
    [[ -z ${DATA_PATH:-} ]] || find_data
  else
    [[ $output ]] || fail "Set OUTPUT_DIR to a folder for this run alone."
    find_data
    split_words program "${LAUNCHER:-deepspeed}"
    program+=("$ROOT/pretrain_gpt_dirgeo.py")
  fi
  common_flags "$@"
  run_or_print "${program[@]}" "${EDIT[@]}" "${common[@]}" \
    --data-cache-path "$output/data-cache" --save "$output/checkpoints" --load "$output/checkpoints" \
    --tensorboard-dir "$output/tensorboard" "$@"
}
