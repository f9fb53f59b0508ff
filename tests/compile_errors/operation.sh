#!/bin/sh
# An operation that is not fully described must not compile, with no warning flags at all.
# Usage: operation.sh COMPILER
set -eu
root=$(cd "$(dirname "$0")/../.." && pwd)
compiler=$1

compile() {
  LC_ALL=C "$compiler" -std=c++20 -fsyntax-only -I"$root" "$@" "$root/tests/compile_errors/operation.cpp" 2>&1
}

# refused MACRO MESSAGE
refused() {
  if output=$(compile "-D$1"); then
    echo "FAILED: the operation compiles with $1"
    exit 1
  fi
  printf '%s: ' "$1"
  printf '%s\n' "$output" | grep -m 1 -E "error: .*($2)" || { printf '%s\n' "$output"; exit 1; }
}

compile
refused UNLISTED_ATTRIBUTE 'only 3 names (were )?provided'
refused UNCOMPARABLE_ATTRIBUTE 'graph mode cannot compare this attribute'
refused OPERAND_WITHOUT_ACCESS 'an operand must say how it is accessed'
refused UNNAMED 'an operation must name itself'
refused UNCOUNTED_FLOPS 'an operation must count its FLOPs'
refused OPERAND_BY_NUMBER "no member named 'inputs'"
