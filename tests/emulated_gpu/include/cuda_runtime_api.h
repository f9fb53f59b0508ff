#pragma once

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.

using cudaStream_t = struct CUstream_st*;

/// What went wrong, in words.
using cudaError_t = const char*;
inline constexpr cudaError_t cudaSuccess = nullptr;

// NOLINTEND(readability-identifier-naming)
