#!/usr/bin/env bash
# What each pod of kubernetes.yaml runs. Usage: pod.sh RECIPE [FLAG...]
# Exits with 75 where Kubernetes should start the pod again without counting a failure.
# shellcheck source=examples/jobs/common.sh
source "$(dirname -- "$0")/common.sh"

: "${NODES:?}" "${GPUS_PER_NODE:?}" "${MASTER_ADDR:?}" "${JOB_COMPLETION_INDEX:?}"
begin_job "$@"

run_node() {
  # Without ssh, DeepSpeed takes only the number of hosts and their slots from the hostfile.
  "$JOBS/node.sh" "$(seq -f "pod-%g slots=$GPUS_PER_NODE" "$NODES")" "$JOB_COMPLETION_INDEX" "${recipe[@]}" &
  local node=$!
  # Kubernetes signals this process alone.
  trap 'kill -TERM "$node" 2>/dev/null || true' TERM
  wait_for "$node"
}

if ! train_with run_node; then
  made_progress || give_up
  note "Stopped; the checkpoint is at step $(saved_step)."
  exit "$TRY_AGAIN"
fi
((JOB_COMPLETION_INDEX > 0)) || exec "$JOBS/finish.sh"
