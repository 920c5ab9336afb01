"""Shell stand-ins for gcloud, xpk, Slurm and the trainer, and the folder in which they record their calls."""

import dataclasses
import os
import re
import shutil
import time
from pathlib import Path

# Start n of task t does what word t of line n of `plan` says: exit with a code, or wait to be signalled and save.
TRAINER = r"""
[[ $1 != -P ]] || shift 3
me=$WORLD/task${TASK:=$SLURM_PROCID}
echo >>"$me.starts"
read -ra steps < <(tail -n "+$(wc -l <"$me.starts")" "$WORLD/plan")
printf '%s\0' "$VISUOMOTOR_DEVICES" "${VISUOMOTOR_CACHE:-}" "$@" >"$me.words"
printf %s "${WANDB_API_KEY:-}" >"$me.key"
[[ ! -f $2 ]] || cp "$2" "$me.py"
step=${steps[TASK]:-0}
echo "the trainer does $step"
case $step in
  preempt) echo SUSPENDED >"$WORLD/state" && exit 1 ;;
  wait)
    trap 'trap : TERM; sleep 1; echo >>"$me.saves"; exit 143' TERM
    touch "$me.waits"
    while ((SECONDS < 30)); do sleep 0.1; done ;;
esac
exit "$step"
"""
GCLOUD = r"""
cd "$WORLD"
[[ -z ${TASK:-} ]] || { echo "$*" >from-host && exit; }
echo "$*" >>calls
[[ $4 != "$(cat failing 2>/dev/null)" ]] || exit 1
case $4 in
  list) echo "job-2 ACTIVE" && if [[ -f state ]]; then echo "job $(<state)"; fi ;;
  create) mkdir host0 host1 && echo ACTIVE >state ;;
  delete) rm -rf state host0 host1 ;;
  scp) cp -r "$5" host0 && cp -r "$5" host1 ;;
  ssh)
    [[ $(<state) == ACTIVE ]] || exit 255
    for host in 0 1; do (cd "host$host" && unset WANDB_API_KEY && TASK=$host bash -c "${8#--command=}"); done ;;
esac
"""
SRUN = r"""
while [[ $1 == --* ]]; do shift; done
highest=0
for task in 0 1; do SLURM_PROCID=$task "$@"; ((code = $?, highest = code > highest ? code : highest)); done
exit "$highest"
"""
SBATCH = r"""
printf '%s\n' "$@" >"$WORLD/calls"
for ((start = 0; ; start++)); do
  SLURM_JOB_ID=7 SLURM_RESTART_COUNT=$start bash "${@: -1}"
  echo $? >"$WORLD/code"
  rm "$WORLD/requeue 7" 2>/dev/null || exit 0
done
"""
STAND_INS = {
    "visuomotor": TRAINER,
    "gcloud": GCLOUD,
    "hostname": "echo host$TASK",
    "python3": 'mkdir -p tools/bin && cp "$WORLD/bin/uv" tools/bin',
    "uv": '[[ ! -f $WORLD/no-packages ]] || { echo "no such package" && exit 1; }',
    "sleep": f"exec {shutil.which('sleep')} 0.02",
    "xpk": r'''printf '%s\0' "$@" >"$WORLD/calls"''',
    "sbatch": SBATCH,
    "srun": SRUN,
    "squeue": 'cat "$WORLD/state" 2>/dev/null || echo RUNNING None',
    "scontrol": 'touch "$WORLD/$*"',
}
UTILITIES = "awk bash cat chmod cp dirname find flock grep head mkdir mktemp rm setsid tail touch true wc"


@dataclasses.dataclass
class World:
    folder: Path

    def add(self, name, text):
        (self.folder / "bin" / name).write_text(f"#!{shutil.which('bash')}\n{text}\n")
        (self.folder / "bin" / name).chmod(0o755)

    def plan(self, *starts):
        (self.folder / "plan").write_text("".join(f"{start}\n" for start in starts))

    def read(self, name):
        return os.fsdecode((self.folder / name).read_bytes()) if (self.folder / name).exists() else ""

    def count(self, name):
        return self.read(name).count("\n")

    def words(self, name="task0.words"):
        return self.read(name).split("\0")[:-1]

    def changes(self):
        return re.findall(r"queued-resources (create|delete) job ", self.read("calls"))

    def await_files(self, *names):
        until(lambda: all((self.folder / name).exists() for name in names))


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
