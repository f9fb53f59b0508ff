#!/usr/bin/env bash
# Builds and runs the first model in an empty folder, as a new user would, and trains with the program.
#   check.sh install BUILD_FOLDER    from an installation that has been moved
#   check.sh archive FILE.tar.gz     from what `make package` makes
#   check.sh git URL                 through FetchContent, which builds the whole library
set -euo pipefail
here=$(dirname "$(realpath "$0")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export TESSERA_OFFLINE=1

prefix="$work/moved prefix"
program=$prefix/bin/tessera
source=-DCMAKE_PREFIX_PATH=$prefix
case $1 in
  install) cmake --install "$2" --prefix "$work/prefix" >/dev/null && mv "$work/prefix" "$prefix" ;;
  archive) mkdir "$prefix" && tar -xzf "$2" -C "$prefix" --strip-components=1 ;;
  git) source=-DTESSERA_GIT=$2 program=$work/build/_deps/tessera-build/bin/tessera ;;
esac

cd "$work"
cp "$here/CMakeLists.txt" "$here/../../examples/first_model.cpp" .
cmake -S . -B build -G Ninja "$source" >/dev/null
cmake --build build
cmake -DPROGRAM=build/first_model -DLIMIT=0.05 -P "$here/../examples/final_loss.cmake"
"$program" train --model convnet --data shapes --steps 5 --eval-batches 1 --out run
[[ $1 != git ]] || exit 0

ldd "$program" | grep -F "$prefix/bin/../lib/libtessera.so"
if ldd "$program" | grep -E 'libcu(da|blas|dnn)|libnccl|libmpi'; then echo "the program needs a backend's libraries" && exit 1; fi
if [[ -e $prefix/include/tessera/core/array/array.h ]]; then echo "an internal header is installed" && exit 1; fi
if nm -DC --defined-only "$prefix/lib/libtessera.so" | grep -v 'tessera::'; then echo "these are exported too" && exit 1; fi
for module in "$prefix"/lib/libtessera_cpu_*.so; do
  exported=$(nm -D --defined-only --format=just-symbols "$module")
  if [[ $exported != tessera_open_cpu ]]; then echo "$module exports more than its entry point: $exported" && exit 1; fi
done
