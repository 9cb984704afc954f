#!/usr/bin/env bash
# Run one node's ranks under the deepspeed launcher, for hostfile.sh and pod.sh.
# Usage: node.sh HOSTFILE_TEXT NODE_RANK RECIPE [FLAG...]
# SIGTERM makes the job save and stop; SIGUSR1 kills this node's ranks.
# shellcheck source=examples/recipes/environment.sh
source "$(dirname -- "$0")/../recipes/environment.sh"

wanted=train
trap '[[ $wanted == kill ]] || wanted=save' TERM HUP
trap 'wanted=kill' USR1

hostfile=$(mktemp)
trap 'rm -f -- "$hostfile"' EXIT
printf '%s\n' "$1" >"$hostfile"

# Given a hostfile, the launcher overwrites CUDA_VISIBLE_DEVICES with 0, 1 and so on. It takes other devices
# only from --include, and only if the hostfile has that many slots.
include=()
use_visible_devices() {
  local devices host slots chosen=() IFS
  IFS=, read -ra devices <<<"$CUDA_VISIBLE_DEVICES"
  [[ $CUDA_VISIBLE_DEVICES =~ ^[0-9]{1,3}(,[0-9]{1,3})*$ ]] || return 1
  while IFS=$' \t' read -r host slots; do
    [[ $slots =~ ^slots=([1-9][0-9]*) ]] && ((BASH_REMATCH[1] <= ${#devices[@]})) || return 1
    IFS=,
    chosen+=("$host:${devices[*]:0:BASH_REMATCH[1]}")
  done <<<"$1"
  IFS=@
  include=(--include "${chosen[*]}")
  sed -E 's/slots=[0-9]+/slots=1000/' <<<"$1" >"$hostfile"
}
if [[ ${CUDA_VISIBLE_DEVICES:-} ]] && ! use_visible_devices "$1"; then
  note "CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES is ignored: it must number a GPU for each slot of the hostfile."
fi

LAUNCHER=$(quote deepspeed --hostfile "$hostfile" "${include[@]}" --no_ssh --node_rank "$2" \
  --master_addr "$MASTER_ADDR" --master_port "${MASTER_PORT:-29500}") "${@:3}" &
launcher=$!

# Signals go straight to the ranks. The outer deepspeed process forwards none, and the inner one gives a
# rank 30 seconds, too little for a large save.
ranks() {
  local inner
  for inner in $(pgrep -P "$launcher"); do pgrep -P "$inner" || true; done
}

# Until Megatron has installed its handler, SIGTERM would kill the rank and leave the others waiting for it.
handles_sigterm() {
  local caught
  caught=$(awk '$1 == "SigCgt:" { print $2 }' "/proc/$1/status" 2>/dev/null) && ((0x${caught:-0} >> 14 & 1))
}

while kill -0 "$launcher" 2>/dev/null; do
  if [[ $wanted == kill ]]; then
    for rank in $(ranks); do kill -KILL "$rank" 2>/dev/null || true; done
  elif [[ $wanted == save ]]; then
    # One is enough: the ranks agree on it after each step.
    for rank in $(ranks); do
      if handles_sigterm "$rank" && kill -TERM "$rank"; then
        wanted=saving
        break
      fi
    done
  fi
  sleep 0.2 || true
done
wait "$launcher"
