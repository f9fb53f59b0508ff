#include <bit>

#include "core/cuda/kernels.h"
#include "core/cuda/kernels/sort.cuh"
#include "core/cuda/kernels/team.cuh"

namespace tessera::detail::cuda {
namespace {

struct Selection {
  const char* x;
  char* values;
  int64_t* indices;
  int64_t columns;
  int64_t k;
  DType dtype;
  bool largest;

  /// Orders elements of any dtype as unsigned integers, best first.
  __device__ uint64_t key(int64_t offset) const {
    constexpr uint64_t sign = uint64_t{1} << 63U;
    uint64_t ascending = ~uint64_t{0};
    if (!is_floating_point(dtype)) {
      ascending = static_cast<uint64_t>(load_as<int64_t>(x, dtype, offset)) ^ sign;
    } else if (const auto value = load_as<double>(x, dtype, offset); value == value) {
      const auto bits = static_cast<uint64_t>(__double_as_longlong(value));
      ascending = value < 0 ? ~bits : bits | sign;
    }
    return largest ? ~ascending : ascending;
  }

  __device__ void award(int64_t row, int64_t place, int64_t column) const {
    indices[row * k + place] = column;
    const auto size = static_cast<int64_t>(element_size(dtype));
    for (int64_t byte = 0; byte < size; ++byte) {
      values[(row * k + place) * size + byte] = x[(row * columns + column) * size + byte];
    }
  }
};

struct Candidate {
  uint64_t key;
  int64_t column;

  __device__ bool beats(const Candidate& other) const {
    return key < other.key || (key == other.key && column < other.column);
  }
};

/// One pass over the row per place, for the best of the elements that the last winner beats.
__global__ void select_kernel(RowTeams teams, Selection selection) {
  constexpr int64_t no_column = std::numeric_limits<int64_t>::max();
  const Team<1> team(teams);
  const auto least = [](auto a, auto b) { return a < b ? a : b; };
  Candidate winner{0, -1};
  for (int64_t place = 0; place < selection.k; ++place) {
    Candidate best{~uint64_t{0}, no_column};
    team.for_each_vector([&](int64_t column) {
      const Candidate candidate{selection.key(team.row_start() + column), column};
      if (winner.beats(candidate) && candidate.beats(best)) best = candidate;
    });
    winner.key = combine_lanes(best.key, team.lanes(), least);
    winner.column = combine_lanes(best.key == winner.key ? best.column : no_column, team.lanes(), least);
    if (team.leads()) selection.award(team.row(), place, winner.column);
  }
}

__global__ void key_by_value_kernel(int64_t count, Selection selection, uint64_t* keys, int64_t* offsets) {
  const int64_t i = thread_index();
  if (i >= count) return;
  keys[i] = selection.key(i);
  offsets[i] = i;
}

__global__ void key_by_row_kernel(int64_t count, int64_t columns, uint64_t* keys, const int64_t* offsets) {
  const int64_t i = thread_index();
  if (i < count) keys[i] = static_cast<uint64_t>(offsets[i] / columns);
}

__global__ void award_sorted_kernel(int64_t count, Selection selection, const int64_t* offsets) {
  const int64_t i = thread_index();
  if (i >= count) return;
  const int64_t row = i / selection.k;
  const int64_t place = i % selection.k;
  selection.award(row, place, offsets[row * selection.columns + place] % selection.columns);
}

/// Sorts all elements by value and then, stably, by row.
void select_by_sorting(const Launch& work, const Selection& selection, int64_t rows) {
  const int64_t count = rows * selection.columns;
  Pairs pairs(work, count);
  launch_kernel(key_by_value_kernel, grid_for(count), work, count, selection, pairs.key_data(), pairs.value_data());
  pairs.sort(work, 64);
  if (rows > 1) {
    launch_kernel(key_by_row_kernel, grid_for(count), work, count, selection.columns, pairs.key_data(),
                  pairs.value_data());
    pairs.sort(work, static_cast<int>(std::bit_width(static_cast<uint64_t>(rows - 1))));
  }
  launch_kernel(award_sorted_kernel, grid_for(rows * selection.k), work, rows * selection.k, selection,
                pairs.value_data());
}

}  // namespace

void run(const op::TopK& args, const Launch& work) {
  constexpr int64_t most_passes = 32;
  const Array& x = args.x;
  const Array& values = args.values;
  const Selection selection{x.data<char>(), values.data<char>(), args.indices.data<int64_t>(),
                            x.size(1),      values.size(1),      x.dtype(),
                            args.largest};
  if (selection.k > most_passes) return select_by_sorting(work, selection, x.size(0));
  const RowTeams teams(x, 1);
  launch_kernel(select_kernel, teams.grid(), work, teams, selection);
}

}  // namespace tessera::detail::cuda
