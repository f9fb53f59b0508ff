#!/usr/bin/env bash
# rehearse.sh ARCHIVE|BUILD [FOLDER...]: runs a GPU bundle's script to its end on the simulator, at small scale, as on
# another machine. A private mount namespace hides the checkout, each FOLDER, and some libraries that a GPU host lacks.
# Given a build folder, it first packs that.
set -euo pipefail
(($# > 0)) || { echo "usage: rehearse.sh ARCHIVE|BUILD [FOLDER...]" >&2 && exit 2; }
root=$(realpath "$(dirname "$0")/../../..")
archive=$(realpath -e "$1")
shift
hidden=("$root" "$(dirname "$archive")")
for folder in "$@"; do hidden+=("$(realpath -e "$folder")"); done

isolate=(unshare --mount)
((EUID == 0)) || isolate+=(--map-root-user)
"${isolate[@]}" true || { echo "skipped: this user cannot make a mount namespace" && exit 77; }

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
if [[ -d $archive ]]; then
  hidden[1]=$archive
  # The size limit is for the bundle's own preset, which leaves oneDNN out.
  python3 "$root/tools/bundle/pack.py" --largest 200 "$archive" "$scratch/bundle.tar.gz"
  archive=$scratch/bundle.tar.gz
elif [[ $scratch == "${hidden[1]%/}"/* ]]; then
  unset 'hidden[1]'
fi
tar -xzf "$archive" -C "$scratch"
mkdir "$scratch/elsewhere"
cd "$scratch/elsewhere"

rehearse() {
  local bundle=../tessera-gpu-bundle path
  for path in "$@"; do
    [[ ! -d $path ]] || mount -t tmpfs none "$path"
  done
  for path in /usr/lib/*/lib{tomlplusplus,archive,jpeg}.so.*; do
    [[ ! -f $path || -L $path ]] || mount --bind /dev/null "$path"
  done
  unset TESSERA_DATA
  export XDG_CACHE_HOME=$PWD/cache
  # The first stage runs alone, and the second call must add to its report.
  "$bundle/tests/simulated_gpu/run" 2 "$bundle/qualify" --small basics >first.txt || { cat first.txt && return 1; }
  "$bundle/tests/simulated_gpu/run" 2 "$bundle/qualify" --small --resume
}
"${isolate[@]}" bash -euc "$(declare -f rehearse); rehearse \"\$@\"" rehearse "${hidden[@]}" || {
  grep -A40 -E '^==== .*: (fail|unfinished)' qualification/log.txt
  exit 1
}

python3 - <<'END'
import json

with open("qualification/report.json") as file:
    report = json.load(file)
assert report["simulated"] and report["data"] == "shapes", report["notes"]
assert len(report["stages"]) == 10, list(report["stages"])
for stage, jobs in report["stages"].items():
    assert not any(job["figures"] for job in jobs.values()), f"{stage} gives a simulator's figures"
    ran = any(job["status"] == "pass" for job in jobs.values())
    assert ran or stage == "sanitizer" or "mpi" in str(jobs).lower(), f"{stage} ran nothing"
END
echo "The rehearsal passed in $SECONDS s"
