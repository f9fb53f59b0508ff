#!/usr/bin/env bash
# check_headers.sh BUILD_FOLDER: every header that has been released is still installed, and compiles alone.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
prefix=$(mktemp -d)
trap 'rm -rf "$prefix"' EXIT

cmake --install "$1" --prefix "$prefix" --component main >/dev/null
sed 's|.*|tessera/&|' "$here/headers.txt" |
  xargs -P "$(nproc)" -I HEADER "${CXX:-c++}" -std=c++20 -Wall -Wextra -Werror -fsyntax-only -I "$prefix/include" \
    -include HEADER -x c++ /dev/null
echo "$(wc -l <"$here/headers.txt") headers compile alone"
