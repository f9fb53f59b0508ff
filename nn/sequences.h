#pragma once

#include <cstdint>
#include <optional>
#include <tuple>
#include <vector>

#include "../autograd/tensor.h"

// Batches of sequences whose lengths differ. Packing and unpacking read the lengths on the host, so they cannot be part
// of a graph; there, pass the padded batch and its lengths to the LSTM or GRU instead.
namespace tessera::nn::utils::rnn {

/// The steps of a batch without their padding, in PyTorch's layout.
struct PackedSequence {
  Tensor data;  ///< [total steps, ...]: the first step of each sequence, longest sequence first, then the second steps.
  Tensor batch_sizes;         ///< i64, on the CPU: how many sequences reach each step.
  Tensor sorted_indices{};    ///< The batch's sequences, longest first. It is undefined if they came in that order.
  Tensor unsorted_indices{};  ///< The inverse of that permutation.
};

enum class PaddingSide : uint8_t { right, left };

struct PadSequenceOptions {
  bool batch_first = false;
  Scalar padding_value = 0;
  PaddingSide padding_side = PaddingSide::right;
};

/// Pads sequences [length, ...] to the longest length T, and stacks them as [T, N, ...] or [N, T, ...].
Tensor pad_sequence(const std::vector<Tensor>& sequences, const PadSequenceOptions& options = {});

struct PackOptions {
  bool batch_first = false;
  bool enforce_sorted = true;  ///< Requires the longest sequence to come first.
};

/// Packs a padded batch. `lengths` holds N integers from 1 to T.
PackedSequence pack_padded_sequence(const Tensor& input, const Tensor& lengths, const PackOptions& options = {});
PackedSequence pack_sequence(const std::vector<Tensor>& sequences, bool enforce_sorted = true);

struct PadPackedOptions {
  bool batch_first = false;
  Scalar padding_value = 0;
  std::optional<int64_t> total_length{};  ///< The default is the longest length.
};

/// Returns the padded batch in its original order, and its lengths on the CPU.
std::tuple<Tensor, Tensor> pad_packed_sequence(const PackedSequence& sequence, const PadPackedOptions& options = {});

}  // namespace tessera::nn::utils::rnn
