#!/bin/sh
# A dtype that is not fully described must not compile, with no warning flags at all. Each case edits a copy of
# core/dtype.h and checks core/dtype.cpp against it.
# Usage: dtype.sh COMPILER [FLAG...], where the flags find fmt.
set -eu
root=$(cd "$(dirname "$0")/../.." && pwd)
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
mkdir "$copy/core"

# compile ROW COMPILER...: appends a dtype named `added` to the enum, and ROW to the table.
compile() {
  row=$1 compiler=$2
  shift 2
  sed -e '/^enum class DType /s/ };/, added };/' -e "s/^#define TESSERA_DTYPES(X)/& $row/" "$root/core/dtype.h" \
    >"$copy/core/dtype.h"
  LC_ALL=C "$compiler" -std=c++20 -fsyntax-only -I"$copy" -I"$root" "$@" "$root/core/dtype.cpp" >"$copy/output" 2>&1
}

# refused ROW MESSAGE COMPILER...
refused() {
  row=$1 message=$2
  shift 2
  if compile "$row" "$@"; then
    echo "FAILED: the new dtype compiles with the row '$row'"
    exit 1
  fi
  grep -m 1 -E "error: .*($message)" "$copy/output" || { cat "$copy/output"; exit 1; }
}

compile 'X(added, int16_t, "added", "I16", 2, integer, true, 15, 0, i64)' "$@" || { cat "$copy/output"; exit 1; }
refused '' "'added' not handled in switch" "$@"
refused 'X(added, int16_t, "added", "I16", 2, integer, true, 15, 0)' 'requires 10 arguments|too few arguments' "$@"
refused 'X(added, int16_t, "added", "I16", 1, integer, true, 15, 0, i64)' 'does not fit its element type' "$@"
