#!/usr/bin/env bash
# The batch script: trains with one task for each GPU, and requeues the job if the run can go on.
set -u
# @settings

fatal=254
# srun returns the highest of its tasks' codes, so one task's mistake is given a code above the others' "host lost".
# Slurm signals every process of a task: this shell only has to outlive the trainer.
task='
trap : TERM
bash -c "$1"
code=$?
((code == 0 || code == 42 || (code >= 128 && code != 130))) || code=$2
exit "$code"'

restarts=${SLURM_RESTART_COUNT:-0}
give_up() {
  echo "visuomotor: giving up after $max_restarts restarts. Launch again to resume." >&2
  exit 1
}
((restarts <= max_restarts)) || give_up

# Without a trap, Slurm's SIGTERM would end this shell, and with it the job, in the middle of a save.
trap : TERM
# One task's exit must not kill another that is still saving, but a task that hangs is ended after a quarter of an hour.
srun --kill-on-bad-exit=0 --wait=900 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" bash -c "$task" task "$train" "$fatal"
code=$?
((code != fatal)) || exit 1
((code == 42 || code >= 128)) || exit "$code"

# A job that is no longer running was cancelled, which a requeue would undo, or Slurm is requeueing it already.
for _ in 1 2 3 4 5; do
  state=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format='%T %r') && break
  sleep 5
done
if [[ $state == RUNNING* || $state == *TimeLimit ]]; then
  ((restarts < max_restarts)) || give_up
  echo "visuomotor: the trainer ended with code $code. Restart $((restarts + 1)) of $max_restarts." >&2
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
