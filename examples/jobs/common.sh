# shellcheck shell=bash
# What the jobs share: how far the run in OUTPUT_DIR has come.
# Megatron exits with 0 both when it finishes and when it saves and stops, so only the checkpoint can tell.

# shellcheck source=examples/recipes/environment.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/../recipes/environment.sh"

# shellcheck disable=SC2034  # the jobs use these
JOBS=$ROOT/examples/jobs TRY_AGAIN=75 # EX_TEMPFAIL

# Usage: begin_job RECIPE [FLAG...]. A mistake in the variables stops the job here.
begin_job() {
  [[ -f ${1:-} && -x $1 ]] || fail "'${1:-}' is not an executable recipe. Name one, such as $ROOT/examples/recipes/2.7b.sh."
  recipe=("$(realpath -- "$1")" "${@:2}")
  training_command=$(DRY_RUN=1 LAUNCHER=python "${recipe[@]}")
  if is_on DRY_RUN; then
    printf '%s\n' "$training_command"
    exit 0
  fi
  mkdir -p -- "$OUTPUT_DIR"
}

saved_step() {
  local step
  step=$(cat -- "$OUTPUT_DIR/checkpoints/latest_checkpointed_iteration.txt" 2>/dev/null) || true
  [[ $step =~ ^[0-9]+$ ]] && echo "$step" || echo 0
}

last_step_is_saved() {
  local step config
  step=$(saved_step)
  printf -v config '%s/checkpoints/iter_%07d/run_config.yaml' "$OUTPUT_DIR" "$step"
  [[ -f $config ]] && awk -v step="$step" '
    /^[a-z]/ { section = $1 }
    section == "train:" && $1 == "train_iters:" { finished = step + 0 >= $2 + 0 }
    END { exit !finished }' <"$config"
}

# Whether this very command has run to its end. With other flags the launch script must judge the folder.
is_trained() {
  [[ -f $OUTPUT_DIR/.trained && $(<"$OUTPUT_DIR/.trained") == "$training_command" ]] && last_step_is_saved
}

# Usage: train_with COMMAND... Runs it unless the run is over, and succeeds if it is over now.
train_with() {
  local draft
  first_step=$(saved_step) status=0
  is_trained && return
  "$@" || status=$?
  ((status == 0)) && last_step_is_saved || return 1
  # Every Kubernetes pod does this at once.
  draft=$OUTPUT_DIR/.trained.$HOSTNAME.$$
  printf '%s\n' "$training_command" >"$draft" && mv -- "$draft" "$OUTPUT_DIR/.trained"
}

# Jobs try again only after an attempt that saved a newer checkpoint, so no fault can loop for ever.
made_progress() {
  (($(saved_step) > first_step))
}

give_up() {
  fail "Training ended with status $status and saved nothing after step $first_step. Not trying again: see the log above."
}

# Usage: wait_for PID. A plain `wait` returns early whenever a trap runs.
wait_for() {
  while kill -0 "$1" 2>/dev/null; do wait "$1" || true; done
  wait "$1"
}
