#!/usr/bin/env bash
# cases_on_processes.sh PROGRAM REPORT ARGUMENTS...: runs test cases on TESSERA_TEST_RANKS (8) processes, in one launch.
set -euo pipefail
program=$1 report=$2
shift 2

if [[ -z ${OMPI_COMM_WORLD_RANK:-} ]]; then
  exec "$(dirname "$0")/mpirun.sh" -n "${TESSERA_TEST_RANKS:-8}" "$0" "$program" "$report" "$@"
fi

# After a failed assertion the processes would be out of step, so the first one ends the run.
((OMPI_COMM_WORLD_RANK != 0)) || exec "$program" "$@" --abort --report "$report"
# The others speak only of a failure, and leave it to rank 0 to say that everything was skipped.
output=$("$program" "$@" --abort) || {
  status=$?
  ((status == 77)) || { tail -n 12 <<<"$output" | sed "s/^/rank $OMPI_COMM_WORLD_RANK: /" && exit $status; }
}
