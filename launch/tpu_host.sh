#!/usr/bin/env bash
# Runs on each TPU host as `install`, `run ATTEMPT` or `stop ATTEMPT`. gcloud retries, so each can be repeated.
set -u
# @settings

cd "$(dirname "$0")" || exit 1
attempt=attempts/${2:-}
touch heard

reply() { printf '\n@reply %s %s\n' "$(hostname)" "$1"; }
running() { ! flock --nonblock "$attempt/lock" true; }

# What the trainer has logged since the last time, then `running` or its exit code. A reboot leaves no code.
report() {
  local status=running shown size
  running || status=$(cat "$attempt/code" 2>/dev/null || echo 42)
  shown=$(cat "$attempt/shown" 2>/dev/null || echo 0)
  size=$(wc -l <"$attempt/log")
  head -n "$size" "$attempt/log" | tail -n "+$((shown + 1))" | tail -n 100
  echo "$size" >"$attempt/shown"
  reply "$status"
}

supervise() {
  source environment
  PATH=$PWD/venv/bin:$PATH bash -c "$train" 9>&- &
  echo $! >"$attempt/pid"
  wait $!
  echo $? >"$attempt/code"
  exec 9>&-
  # If the launching machine has gone, nobody else will delete the idle pod.
  while [[ $(<latest) == "$attempt" ]]; do
    [[ -n $(find heard -mmin -30) ]] ||
      exec gcloud compute tpus queued-resources delete "$name" "${place[@]}" --force --async --quiet
    sleep 60
  done
}

case $1 in
  install)
    chmod 600 environment
    # The TPU images' own Python is too old, so uv fetches one.
    {
      python3 -m pip install --quiet --upgrade --target tools uv &&
        tools/bin/uv venv --quiet --clear --python "$python" venv &&
        tools/bin/uv pip install --quiet --python venv --constraint constraints.txt "${packages[@]}"
    } 2>&1 && reply ready
    ;;
  run)
    mkdir -p attempts
    if mkdir "$attempt" 2>/dev/null; then
      echo "$attempt" >latest
      # Detached, so that a dropped connection does not end it. It inherits the lock, and holds it while it trains.
      (flock 9 && { setsid bash tpu_host.sh supervise "$2" & }) 9>"$attempt/lock" >"$attempt/log" 2>&1 </dev/null
    fi
    report
    ;;
  supervise) supervise ;;
  stop)
    [[ -d $attempt ]] || { reply 42 && exit; }
    while running && [[ ! -s $attempt/pid ]]; do sleep 1; done
    for signal in TERM KILL; do
      ! running || kill -s "$signal" "$(<"$attempt/pid")"
      flock --wait "$grace" "$attempt/lock" true
    done
    running || report
    ;;
esac
