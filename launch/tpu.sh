#!/usr/bin/env bash
# Runs on the launching machine: gets a pod, keeps the trainer running on it, and deletes the pod however the run ends.
set -u
# @settings

here=$(dirname "$0")
log=$here/gcloud.log
owned=0 training=0 restarts=0 replies=''

say() { echo "visuomotor: $*" >&2; }
pause() { sleep 30 >/dev/null 2>&1 & wait $!; } # Unlike a plain sleep, it gives way to a signal.
resource() { gcloud compute tpus queued-resources "$@" "${place[@]}" --quiet </dev/null; }

# Prints nothing if the resource is absent, and fails if the service cannot be reached.
state() {
  local all
  all=$(resource list --format='value(name.basename(),state.state)') || return 1
  awk -v name="$name" '$1 == name { print $2 }' <<<"$all"
}

# Runs tpu_host.sh everywhere. gcloud can succeed though it skipped a host, so the hosts' own replies are counted.
ask() {
  local output
  output=$(resource ssh "$name" --node=all --worker=all --command="bash $folder/tpu_host.sh $*" 2>"$log")
  awk 'NF && $1 != "@reply" && !seen[$0]++' <<<"$output"
  replies=$(awk '/^@reply [^ ]+ (ready|running|[0-9]+)$/ && !seen[$2]++ { print $3 }' <<<"$output")
  (($(wc -w <<<"$replies") >= hosts))
}

delete() {
  local now
  for _ in {1..20}; do
    # Not to the terminal, which may be gone.
    if resource delete "$name" --force >"$log" 2>&1 || { now=$(state 2>/dev/null) && [[ -z $now ]]; }; then
      owned=0
      return 0
    fi
    pause
  done
  cat "$log" >&2
  return 1
}

finish() {
  local code=$?
  trap '' HUP INT PIPE TERM
  if ((owned)); then
    if ((training)); then
      say "waiting for the trainer to save."
      ask stop "$restarts"
    fi
    say "deleting $name."
    delete || {
      say "$name MAY STILL BE BILLED. Run: gcloud compute tpus queued-resources delete $name ${place[*]} --force"
      code=1
    }
  fi
  exit "$code"
}

# Fails if the pod was taken away before it was ready.
create() {
  owned=1
  say "asking for $name."
  resource create "$name" "${request[@]}" || exit 1
  local now before=''
  while :; do
    if now=$(state); then
      [[ $now == "$before" ]] || say "$name is ${now:-gone}."
      before=$now
      case $now in
        ACTIVE) return 0 ;;
        SUSPENDING | SUSPENDED | FAILED)
          resource describe "$name" --format='yaml(state)' >&2
          return 1 ;;
        DELETING | '') exit 1 ;;
      esac
    fi
    pause
  done
}

# Fails if the pod was taken away meanwhile.
install() {
  # The values go in a file that only its owner can read, never in a command line.
  (umask 077 && for variable in ${passed[@]+"${passed[@]}"}; do
    printf 'export %s=%q\n' "$variable" "${!variable}"
  done >"$here/$folder/environment")
  for _ in 1 2 3; do
    resource scp "$here/$folder" "$name:" --recurse --node=all --worker=all 2>"$log" && ask install && return
    [[ $(state) == ACTIVE ]] || return 1
    pause
  done
  cat "$log" >&2
  say "the hosts could not be set up."
  exit 1
}

# Returns when a trainer has ended badly or all have finished. Fails if the pod is lost.
watch() {
  local now silent=0
  while :; do
    if ask run "$restarts"; then
      silent=0
      grep -qx running <<<"$replies" && ! grep -qvx -e running -e 0 <<<"$replies" || return 0
    elif now=$(state); then # Otherwise the fault is this machine's network, and the run goes on.
      if [[ $now == DELETING || -z $now ]]; then
        say "$name has been deleted. Launch again to resume."
        training=0
        exit 1
      fi
      [[ $now == ACTIVE ]] && ((++silent < 5)) || return 1
    fi
    pause
  done
}

# Returns if the trainer should start again on the same pod. Fails if it needs a new one.
attempt() {
  ((owned)) || { create && install; } || return 1
  training=1
  watch || return 1
  training=0
  grep -qvx 0 <<<"$replies" || exit 0
  ask stop "$restarts" && [[ $(state) == ACTIVE ]] || return 1
  for code in $replies; do
    ((code == 0 || code == 42 || (code >= 128 && code != 130))) || exit "$code"
  done
}

existing=$(state) || exit 1
if [[ -n $existing ]]; then
  say "$name exists already. Choose another --name or, if nothing uses it, run:"
  say "gcloud compute tpus queued-resources delete $name ${place[*]} --force"
  exit 1
fi
trap finish EXIT
trap 'exit 130' INT
trap 'exit 143' HUP PIPE TERM

while :; do
  attempt || { training=0 && delete; } || exit 1
  if ((restarts++ >= max_restarts)); then
    say "giving up after $max_restarts restarts. Launch again to resume."
    exit 1
  fi
  say "restart $restarts of $max_restarts."
done
