#!/bin/sh
# `norm(2, 1)` does not mean what it does in PyTorch, so that spelling alone must give a warning.
# Usage: norm.sh COMPILER
set -eu
root=$(cd "$(dirname "$0")/../.." && pwd)
output=$(LC_ALL=C "$1" -std=c++20 -fsyntax-only -I"$root" -x c++ - 2>&1 <<'SOURCE'
#include "autograd/tensor.h"
void allowed(const tessera::Tensor& g) { g.norm(), g.norm(2), g.norm(2, true), g.norm({0, 1}, false); }
void deprecated(const tessera::Tensor& g) { g.norm(2, 1); }
SOURCE
)
echo "$output"
[ "$(echo "$output" | grep -c 'warning:')" = 1 ]
echo "$output" | grep -q '^<stdin>:3:.*warning:.*deprecated.*vector_norm'
