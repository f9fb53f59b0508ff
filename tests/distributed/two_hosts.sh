#!/usr/bin/env bash
# two_hosts.sh TEST_JOB: trains over MPI on two network namespaces joined by a veth pair, two ranks on each. Then it
# kills a rank, and cuts the link, and requires each to end the job in time.
set -euo pipefail

# mpirun also calls this script, in place of ssh.
if [[ $1 == --on ]]; then
  exec ip netns exec "$TWO_HOSTS-$2" unshare --uts sh -c "hostname $2 && ${*:3}"
fi

job=$(realpath "$1")
self=$(realpath "$0")
readonly timeout=5 slack=5
export TWO_HOSTS=tessera-$$

skip() { echo "skipped: $*" && exit 77; }
((EUID == 0)) || skip "network namespaces need root"
command -v ip >/dev/null || skip "the ip program (iproute2) is missing"
ip netns add "$TWO_HOSTS-a" || skip "this system allows no network namespaces"

work=$(mktemp -d)
processes() { ip netns pids "$TWO_HOSTS-a" && ip netns pids "$TWO_HOSTS-b"; }
clean_up() {
  processes | xargs -r kill -KILL 2>/dev/null || true
  ip netns delete "$TWO_HOSTS-a"
  ip netns delete "$TWO_HOSTS-b"
  rm -rf "$work"
}
trap clean_up EXIT
fail() { cat "$work/log" && echo "FAILED: $*" && exit 1; }

ip netns add "$TWO_HOSTS-b"
ip -n "$TWO_HOSTS-a" link add wire type veth peer name wire netns "$TWO_HOSTS-b"
ip -n "$TWO_HOSTS-a" address add 192.0.2.1/24 dev wire
ip -n "$TWO_HOSTS-b" address add 192.0.2.2/24 dev wire
for host in a b; do
  for link in lo wire; do ip -n "$TWO_HOSTS-$host" link set $link up; done
  # The ranks need no help, but mpirun waits for its daemon across a cut link until TCP gives up: 15 minutes by default.
  ip netns exec "$TWO_HOSTS-$host" sh -c 'echo 5 >/proc/sys/net/ipv4/tcp_retries2'
done

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMP_WAIT_POLICY=passive TMPDIR=$work
printf '#!/bin/sh\nexec "%s" --on "$@"\n' "$self" >"$work/agent"
chmod +x "$work/agent"

# Starts the job in the background, with ranks 0 and 1 on host a and ranks 2 and 3 on host b.
start() {
  timeout -k 5 120 "$self" --on a "${MPIEXEC:-mpirun}" --host a:2,b:2 --bind-to none --mca plm_rsh_agent "$work/agent" \
    --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include wire --mca oob_tcp_if_include wire \
    "$job" run 0 "$1" $timeout >"$work/log" 2>&1 &
  launcher=$!
}

start_and_await_training() {
  start train-forever
  until (($(grep -c 'is training' "$work/log") == 4)); do
    kill -0 $launcher 2>/dev/null || fail "the job did not start"
    sleep 0.1
  done
}

# require_end WHAT PATTERN: the job fails with that message, and within the time-out no rank is left on either host.
require_end() {
  local began=$SECONDS status=0 rank
  for rank in $(sed -n 's/.*is training in process //p' "$work/log"); do
    while [[ -e /proc/$rank/exe ]]; do
      ((SECONDS - began <= timeout + slack)) || fail "$1 left process $rank running"
      sleep 0.1
    done
  done
  local took=$((SECONDS - began))
  wait $launcher || status=$?
  ((status != 0 && status != 124)) || fail "$1 gave status $status"
  grep -qE "$2" "$work/log" || fail "$1 was not reported"
  echo "$1 ended every rank in $took s, and mpirun in $((SECONDS - began)) s: $(grep -m1 -E "$2" "$work/log")"
}

start train
wait $launcher || fail "training failed"
grep -q 'rank 3 is number 1 of 2 on its host' "$work/log" || fail "the ranks were not on two hosts"
expected=$("$job" run 4 train $timeout | grep '^loss')
grep -qxF "$expected" "$work/log" || fail "four threads get $expected"
echo "two hosts got the very loss of four threads: $expected"

start_and_await_training
kill -KILL "$(sed -n 's/rank 2 is training in process //p' "$work/log")"
require_end "a killed rank" 'rank 2 .*(signal 9|has not answered)'

start_and_await_training
ip -n "$TWO_HOSTS-b" link set wire down
require_end "a cut link" 'rank [23] has not answered'
