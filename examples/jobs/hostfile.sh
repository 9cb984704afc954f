#!/usr/bin/env bash
# Train on the hosts of a DeepSpeed hostfile, then export and evaluate. Start it on the first host.
# Usage: hostfile.sh HOSTFILE RECIPE [FLAG...]
# Ctrl-C or SIGTERM saves and stops, and a second one kills the ranks. The same command resumes.
#
# DeepSpeed's own fan-out, pdsh, forwards few variables and lets a shell expand their values. Here each
# host gets the whole environment on ssh's standard input, where no process list shows it.
# shellcheck source=examples/jobs/common.sh
source "$(dirname -- "$0")/common.sh"

[[ -f ${1:-} ]] || fail "Usage: $0 HOSTFILE RECIPE [FLAG...]. A line of HOSTFILE is like: node1 slots=8"
hostfile_text=$(tr -d '\r' <"$1" | sed -E '1s/^\xEF\xBB\xBF//; s/#.*//; /^\s*$/d')
[[ $hostfile_text ]] || fail "$1 names no host. A line is like: node1 slots=8"
mapfile -t hosts < <(awk '{ print $1 }' <<<"$hostfile_text")
begin_job "${@:2}"
declare -a ssh
split_words ssh "${SSH:-ssh -o BatchMode=yes -o ServerAliveInterval=30}"
export MASTER_ADDR=${MASTER_ADDR:-${hosts[0]}}
mkdir -p -- "$OUTPUT_DIR/logs"
pipes=$(mktemp -d)
trap 'rm -rf -- "$pipes"' EXIT

# Usage: node_script NODE_RANK
node_script() {
  local name
  for name in $(compgen -e); do
    case $name in # these describe a host or a login, not the job
      HOSTNAME | DISPLAY | TMPDIR | PWD | OLDPWD | SHLVL | SHELLOPTS | BASHOPTS | SSH_* | XDG_* | _) ;;
      *) quote export "$name=${!name}" ;;
    esac
  done
  # One line, so that bash reads no further and leaves the next one to `read`. If this job dies, the input
  # ends and the ranks save; tee then keeps their output from breaking.
  # shellcheck disable=SC2016  # for the node's shell to expand
  printf '%s || exit; { read -r signal || signal=TERM; kill -s "$signal" $$; read -r signal && kill -s "$signal" $$; } <&0 &>/dev/null & exec %s &> >(%s)\n' \
    "$(quote cd "$PWD")" "$(quote "$JOBS/node.sh" "$hostfile_text" "$1" "${recipe[@]}")" \
    "$(quote tee -a -p "$OUTPUT_DIR/logs/node-$1.log")"
}

inputs=()
# Usage: signal_nodes SIGNAL. A write to a node that has ended kills only the subshell.
signal_nodes() {
  local input
  for input in "${inputs[@]}"; do (echo "$1" >&"$input") 2>/dev/null || true; done
}

stopping=0
stop() {
  if ((stopping++)); then
    signal_nodes USR1
  else
    note "Saving and stopping. Interrupt again to kill the ranks."
    signal_nodes TERM
  fi
}

run_nodes() {
  local rank input running=() result=0
  for rank in "${!hosts[@]}"; do
    mkfifo "$pipes/$rank"
    # A job in the background ignores Ctrl-C; its own session keeps it from a closed terminal too.
    setsid "${ssh[@]}" "${hosts[rank]}" bash -s <"$pipes/$rank" &
    running[rank]=$!
    exec {input}>"$pipes/$rank"
    rm -- "$pipes/$rank"
    inputs+=("$input")
    (node_script "$rank" >&"$input") || true
  done
  ((stopping == 0)) || signal_nodes TERM
  while ((${#running[@]})); do
    for rank in "${!running[@]}"; do
      kill -0 "${running[rank]}" 2>/dev/null && continue
      wait "${running[rank]}" || {
        result=$?
        note "${hosts[rank]} ended with status $result."
        signal_nodes USR1 # the others would wait for it until Megatron's timeout
      }
      unset 'running[rank]'
    done
    sleep 0.2 || true
  done
  for input in "${inputs[@]}"; do exec {input}>&-; done
  inputs=()
  return "$result"
}

trap stop INT TERM HUP
until train_with run_nodes; do
  if ((stopping)); then
    note "Stopped; the checkpoint is at step $(saved_step). The same command resumes."
    exit "$TRY_AGAIN"
  fi
  made_progress || give_up
  note "Resuming from step $(saved_step)."
done
rm -r -- "$pipes"
exec "$JOBS/finish.sh"
