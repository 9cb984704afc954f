#!/usr/bin/env bash
# Train under Slurm, requeueing at the time limit and on preemption, then export and evaluate.
# Usage, from the checkout: CONTAINER=IMAGE sbatch [OPTION...] examples/jobs/slurm.sh RECIPE [FLAG...]
#
#SBATCH --job-name=dirgeo
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# Slurm runs a copy of this file, so its own path says nothing about the checkout.
# shellcheck source=examples/jobs/common.sh
source "${DIRGEO_ROOT:-.}/examples/jobs/common.sh" || {
  echo "dirgeo: Submit from the checkout, or set DIRGEO_ROOT to it." >&2
  exit 1
}

begin_job "$@"
[[ ${SLURM_JOB_ID:-} ]] || fail "Submit this script with sbatch."

srun=(srun --export=ALL --kill-on-bad-exit)
if [[ ${CONTAINER:-} ]]; then
  # A container may not see the home folder, so the cache is named, and mounted below.
  usual_cache=${XDG_CACHE_HOME:-$HOME/.cache}/huggingface
  [[ -w $usual_cache ]] || usual_cache=$OUTPUT_DIR/huggingface
  HF_HOME=$(realpath -ms -- "${HF_HOME:-$usual_cache}")
  export HF_HOME
  mkdir -p -- "$HF_HOME"
  # Each folder keeps its path, so that the variables mean the same on both sides.
  mounts=${CONTAINER_MOUNTS:-}
  while IFS= read -r folder; do
    [[ ! -d $folder ]] || mounts+=${mounts:+,}$folder:$folder
  done < <(realpath -ms -- "$ROOT" "$PWD" "$OUTPUT_DIR" "$(dirname -- "${recipe[0]}")" "$(dirname -- "$DATA_PATH")" \
    "${PRETRAINED:-.}" "${TOKENIZER:-.}" "$HF_HOME" | grep -vx / | sort -u)
  srun+=(--container-image "$CONTAINER" --container-mounts "$mounts" --container-workdir "$PWD")
  # enroot's root is read-only by default, and libraries write their caches under it.
  srun+=(--container-writable)
fi

if ((SLURM_JOB_NUM_NODES == 1)); then
  : "${MASTER_ADDR:=127.0.0.1}"
else
  : "${MASTER_ADDR:=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)}"
fi
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
# Each of srun's tasks is a rank. No launcher stands between it and Slurm's signals, to cut a save short.
export LAUNCHER="python -u"
unset RANK LOCAL_RANK WORLD_SIZE

out_of_time=0 ended_by_slurm=0
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID" || true' USR1
# scancel, or a requeue by Slurm itself. To requeue now would bring a cancelled job back.
trap 'ended_by_slurm=1' TERM

run_step() {
  "${srun[@]}" "$@" &
  wait_for $!
}

is_preempted() {
  [[ $(scontrol show job "$SLURM_JOB_ID") == *" PreemptTime="[0-9]* ]]
}

if train_with run_step "${recipe[@]}"; then
  if ((out_of_time == 0 && ended_by_slurm == 0)); then
    run_step --nodes=1 --ntasks=1 --ntasks-per-node=1 "$JOBS/finish.sh" && exit 0
    ((out_of_time || ended_by_slurm)) || is_preempted || fail "Training is complete, but the export or the evaluation failed."
  fi
  ((out_of_time == 0)) || made_progress || fail "The export and the evaluation need a longer --time. Submit again with one."
fi
((ended_by_slurm == 0)) || fail "Slurm is ending this job; the checkpoint is at step $(saved_step)."
made_progress || is_preempted || give_up
note "Requeueing; the checkpoint is at step $(saved_step)."
scontrol requeue "$SLURM_JOB_ID"
