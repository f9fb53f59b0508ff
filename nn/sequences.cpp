#include "nn/sequences.h"

#include <algorithm>
#include <numeric>

#include "autograd/ops/creation.h"
#include "autograd/ops/join.h"
#include "autograd/ops/support.h"
#include "core/graph/recording.h"

namespace tessera::nn::utils::rnn {

using namespace detail;

namespace {

std::vector<int64_t> read_sizes(std::string_view op, std::string_view name, const Tensor& sizes) {
  graphs::refuse(op, "its shape depends on the lengths; pass the padded batch and its lengths to the layer instead");
  if (index_array(op, sizes).rank() != 1)
    fail("{}: {} has shape {}; it must have one dimension", op, name, sizes.shape());
  return sizes.to_vector<int64_t>();
}

Tensor index_list(const std::vector<int64_t>& values, Device device) { return from_vector(values).to(device); }

}  // namespace

Tensor pad_sequence(const std::vector<Tensor>& sequences, const PadSequenceOptions& options) {
  constexpr std::string_view op = "pad_sequence";
  if (sequences.empty()) fail("{}: the list of sequences is empty", op);
  int64_t longest = 0;
  for (const Tensor& sequence : sequences) {
    existing_dim(op, 0, sequence);
    require_same_device(op, {sequences[0], sequence});
    if (with_erased(sequence.shape(), 0) != with_erased(sequences[0].shape(), 0)) {
      fail("{}: shapes {} and {} may differ only in their first dimension", op, sequences[0].shape(), sequence.shape());
    }
    longest = std::max(longest, sequence.size(0));
  }
  const Tensor value = full({}, options.padding_value, sequences[0].options());
  std::vector<Tensor> parts;
  for (const Tensor& sequence : sequences) {
    parts.push_back(sequence);
    parts.push_back(value.expand(with_size(sequence.shape(), 0, longest - sequence.size(0))));
    if (options.padding_side == PaddingSide::left) std::swap(parts.back(), parts[parts.size() - 2]);
  }
  const Tensor padded = cat(parts).unflatten(0, {static_cast<int64_t>(sequences.size()), longest});
  return options.batch_first ? padded : padded.transpose(0, 1).contiguous();
}

PackedSequence pack_padded_sequence(const Tensor& input, const Tensor& lengths, const PackOptions& options) {
  constexpr std::string_view op = "pack_padded_sequence";
  if (array_of(input, op).rank() < 2) fail("{}: the input has shape {}; it must be [T, N, ...]", op, input.shape());
  const Tensor by_time = options.batch_first ? input.transpose(0, 1) : input;
  const int64_t batch = by_time.size(1);
  const std::vector<int64_t> sizes = read_sizes(op, "lengths", lengths);
  if (lengths.numel() != batch || batch == 0) {
    fail("{}: there are {} lengths for {} sequences; give one for each, and at least one", op, sizes.size(), batch);
  }
  for (const int64_t size : sizes) {
    if (size < 1 || size > by_time.size(0))
      fail("{}: a length is {}; each must be from 1 to {}", op, size, by_time.size(0));
  }
  if (options.enforce_sorted && !std::ranges::is_sorted(sizes, std::greater())) {
    fail("{}: the lengths are not in decreasing order; sort the batch, or set enforce_sorted to false", op);
  }

  std::vector<int64_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t sequence) { return sizes[sequence]; });
  std::vector<int64_t> batch_sizes(sizes[order[0]]);
  std::vector<int64_t> rows;
  for (int64_t step = 0; step < sizes[order[0]]; ++step) {
    for (int64_t& count = batch_sizes[step]; count < batch && sizes[order[count]] > step; ++count) {
      rows.push_back(step * batch + order[count]);
    }
  }
  PackedSequence packed{by_time.flatten(0, 1).index_select(0, index_list(rows, input.device())),
                        from_vector(batch_sizes)};
  if (options.enforce_sorted) return packed;
  std::vector<int64_t> places(order.size());
  for (int64_t place = 0; place < batch; ++place) places[order[place]] = place;
  packed.sorted_indices = index_list(order, input.device());
  packed.unsorted_indices = index_list(places, input.device());
  return packed;
}

PackedSequence pack_sequence(const std::vector<Tensor>& sequences, bool enforce_sorted) {
  const Tensor padded = pad_sequence(sequences);
  std::vector<int64_t> lengths(sequences.size());
  std::ranges::transform(sequences, lengths.begin(), [](const Tensor& sequence) { return sequence.size(0); });
  return pack_padded_sequence(padded, from_vector(lengths), {.enforce_sorted = enforce_sorted});
}

std::tuple<Tensor, Tensor> pad_packed_sequence(const PackedSequence& sequence, const PadPackedOptions& options) {
  constexpr std::string_view op = "pad_packed_sequence";
  const Tensor& data = sequence.data;
  existing_dim(op, 0, data);
  const std::vector<int64_t> batch_sizes = read_sizes(op, "batch_sizes", sequence.batch_sizes);
  if (batch_sizes.empty() || batch_sizes[0] > data.size(0) || batch_sizes.back() < 1 ||
      !std::ranges::is_sorted(batch_sizes, std::greater()) ||
      std::reduce(batch_sizes.begin(), batch_sizes.end()) != data.size(0)) {
    fail("{}: batch_sizes must be positive, never rise, and add up to the rows of data {}", op, data.shape());
  }
  const auto longest = static_cast<int64_t>(batch_sizes.size());
  const int64_t steps = options.total_length.value_or(longest);
  if (steps < longest) fail("{}: total_length is {}; it must be at least the longest length, {}", op, steps, longest);

  // Padding reads an extra row after the data.
  const int64_t batch = batch_sizes[0];
  check_shape(op, {steps, batch}, DType::i64);
  std::vector<int64_t> rows(steps * batch, data.size(0));
  std::vector<int64_t> sizes(batch);
  int64_t row = 0;
  for (int64_t step = 0; step < longest; ++step) {
    for (int64_t place = 0; place < batch_sizes[step]; ++place) {
      rows[step * batch + place] = row++;
      ++sizes[place];
    }
  }
  Tensor index = index_list(rows, data.device()).view({steps, batch});
  Tensor lengths = from_vector(sizes);
  if (sequence.unsorted_indices.defined()) {
    index = index.index_select(1, sequence.unsorted_indices.to(data.device()));
    lengths = lengths.index_select(0, sequence.unsorted_indices.cpu());
  }
  if (options.batch_first) index = index.t();
  const Tensor padding = full(with_size(data.shape(), 0, 1), options.padding_value, data.options());
  return {cat({data, padding}).index_select(0, index.flatten()).unflatten(0, index.shape()), lengths};
}

}  // namespace tessera::nn::utils::rnn
