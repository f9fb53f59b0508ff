#include <algorithm>
#include <vector>

#include "core/cpu/gemm/small_gemm.h"
#include "core/cpu/kernels.h"
#include "core/cpu/kernels/rows.h"
#include "core/cpu/onednn/onednn.h"
#include "core/cpu/transpose.h"
#include "core/cpu/widen.h"
#include "core/portable/attention.h"

// A job is one block of one head's queries, and a thread holds the scores of one job at a time, for only the keys that
// the block can see. Each thread takes consecutive jobs, so it transposes a group's keys once. The gradient recomputes
// the scores.
namespace tessera::detail::cpu {
namespace {

constexpr int64_t queries_per_block = 72;
constexpr int64_t values_per_product = 64;

/// One head's matrix in an array [B, H, rows, columns]; null for an undefined array.
template <class T>
struct HeadMatrix {
  T* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  HeadMatrix(T* rows, int64_t columns) : data(rows), row_stride(columns) {}
  HeadMatrix(const Array& array, int64_t head) {
    if (!array.defined()) return;
    data = array.data<T>() + head / array.size(1) * array.stride(0) + head % array.size(1) * array.stride(1);
    row_stride = array.stride(2);
    column_stride = array.stride(3);
  }

  T* row(int64_t index) const { return data + index * row_stride; }
  Matrix<T> from_row(int64_t index) const { return {row(index), row_stride, 1}; }
};

/// The queries [first, first + queries) of one head, and the keys that any of them can see.
struct Block {
  int64_t head;
  int64_t first;
  int64_t queries;
  KeyRange keys;
};

/// The document of each key, or nothing without positions.
std::vector<KeyRange> documents_of(const Array& positions) {
  if (!positions.defined()) return {};
  const int64_t keys = positions.size(1);
  std::vector<KeyRange> documents(positions.numel());
  for (int64_t first = 0; first < positions.numel(); first += keys)
    find_documents(positions.data<int64_t>() + first, keys, {0, keys}, documents.data() + first);
  return documents;
}

template <class T>
class Attention {
 public:
  Attention(const op::AttentionRule& rule, const op::AttentionInputs& in)
      : rule_(rule),
        q_(in.q),
        k_(in.k),
        v_(in.v),
        mask_(in.mask),
        kept_(in.kept),
        documents_(documents_of(in.positions)) {}

  void forward(const Array& out, T* logsumexp) const {
    if (queries_ == 1) return decode(out, logsumexp);
    const ThreadScratch<T> scratch(threads_, (key_size_ + block_rows_) * pitch_);
    for_each_part(threads_, jobs_, [&](int part, int64_t begin, int64_t end) {
      T* scaled_keys = scratch[part];
      T* scores = scaled_keys + key_size_ * pitch_;
      for (int64_t job = begin; job < end; ++job) {
        const Block block = block_of(job);
        const auto [head, first, queries, keys] = block;
        if (job == begin || starts_group(job)) transpose_into(scaled_keys, {k_, head / group_}, key_size_, rule_.scale);
        multiply_by_transposed(scores, block, {q_, head}, scaled_keys, key_size_);
        for (int64_t i = 0; i < queries; ++i)
          logsumexp[head * queries_ + first + i] = find_weights(scores + i * pitch_, head, first + i, keys);
        const HeadMatrix<T> result(out, head);
        small_gemm<T>({queries,
                       value_size_,
                       keys.size(),
                       {scores + keys.begin, pitch_},
                       HeadMatrix<T>(v_, head / group_).from_row(keys.begin),
                       result.row(first),
                       result.row_stride});
      }
    });
  }

  /// The heads of a group add to the same gradients of keys and values. The thread that starts a group owns those, and
  /// one that joins it later adds to spare ones.
  void backward(const op::AttentionGrad& args) const {
    const ThreadScratch<T> scratch(threads_, (key_size_ + value_size_ + 2 * block_rows_) * pitch_);
    const ThreadScratch<T> spares(threads_, threads_ > 1 ? keys_ * (key_size_ + value_size_) : 0);
    const auto own_grads = [&](int64_t job) {
      const int64_t group = job / blocks_ / group_;
      return GroupGrads{{args.dk, group}, {args.dv, group}};
    };
    const auto spare_grads = [&](int part) {
      return GroupGrads{{spares[part], key_size_}, {spares[part] + keys_ * key_size_, value_size_}};
    };
    std::vector<int64_t> first_jobs(threads_);
    for_each_part(threads_, jobs_, [&](int part, int64_t begin, int64_t end) {
      first_jobs[part] = begin;
      for (int64_t job = begin; job < end;) {
        const int64_t group_end = std::min(end, (job / (group_ * blocks_) + 1) * group_ * blocks_);
        backward_group(job, group_end, args, starts_group(job) ? own_grads(job) : spare_grads(part), scratch[part]);
        job = group_end;
      }
    });
    if (std::ranges::all_of(first_jobs, [&](int64_t job) { return starts_group(job); })) return;
    parallel_for(keys_, row_grain(threads_ * key_size_), [&](int64_t begin, int64_t end) {
      for (int part = 0; part < threads_; ++part) {
        if (starts_group(first_jobs[part])) continue;
        const GroupGrads sums = own_grads(first_jobs[part]);
        add_rows(sums.dk, spare_grads(part).dk, {begin, end}, key_size_);
        add_rows(sums.dv, spare_grads(part).dv, {begin, end}, value_size_);
      }
    });
  }

 private:
  struct GroupGrads {
    HeadMatrix<T> dk;
    HeadMatrix<T> dv;
  };

  /// One query would not repay transposing the keys. A group's heads go together, so the cache is read once.
  void decode(const Array& out, T* logsumexp) const {
    const int64_t groups = heads_ / group_;
    const int threads = threads_for(groups, row_grain(keys_ * key_size_));
    const ThreadScratch<T> scratch(threads, group_ * pitch_);
    const auto scale = static_cast<T>(rule_.scale);
    for_each_part(threads, groups, [&](int part, int64_t begin, int64_t end) {
      T* scores = scratch[part];
      for (int64_t head = begin * group_; head < end * group_; head += group_) {
        const KeyRange keys = visible_to(head, 0);
        const HeadMatrix<T> k(k_, head / group_);
        const Matrix<T> q{HeadMatrix<T>(q_, head).data, q_.stride(1)};
        for (int64_t key = keys.begin; key < keys.end; ++key) {
          for (int64_t i = 0; i < group_; ++i)
            scores[i * pitch_ + key] = row_dot(q.data + i * q.row_stride, k.row(key), key_size_) * scale;
        }
        for (int64_t i = 0; i < group_; ++i) logsumexp[head + i] = find_weights(scores + i * pitch_, head + i, 0, keys);
        const HeadMatrix<T> v(v_, head / group_);
        T* result = HeadMatrix<T>(out, head).data;
        // The product passes over its values several times, so it gets as many as stay in the L1 cache.
        for (int64_t key = keys.begin; key < keys.end; key += values_per_product) {
          small_gemm<T>({group_,
                         value_size_,
                         std::min(values_per_product, keys.end - key),
                         {scores + key, pitch_},
                         v.from_row(key),
                         result,
                         out.stride(1),
                         key > keys.begin});
        }
      }
    });
  }

  /// Runs the jobs [begin, end), which are of one group, and overwrites `grads` with their sum.
  void backward_group(int64_t begin, int64_t end, const op::AttentionGrad& args, const GroupGrads& grads,
                      T* scratch) const {
    const int64_t group = begin / blocks_ / group_;
    const HeadMatrix<T> k(k_, group);
    const auto [dk, dv] = grads;
    T* scaled_keys = scratch;
    T* values = scaled_keys + key_size_ * pitch_;
    T* weights = values + value_size_ * pitch_;
    T* slopes = weights + block_rows_ * pitch_;
    transpose_into(scaled_keys, k, key_size_, rule_.scale);
    transpose_into(values, {v_, group}, value_size_, 1);
    for (int64_t key = 0; key < keys_; ++key) {
      std::fill_n(dk.row(key), key_size_, T(0));
      std::fill_n(dv.row(key), value_size_, T(0));
    }

    for (int64_t job = begin; job < end; ++job) {
      const Block block = block_of(job);
      const auto [head, first, queries, keys] = block;
      const HeadMatrix<T> q(q_, head);
      const HeadMatrix<T> out(args.out, head);
      const HeadMatrix<T> dout(args.dout, head);
      const HeadMatrix<T> dq(args.dq, head);
      const T* logsumexp = args.logsumexp.data<T>() + head * queries_;
      multiply_by_transposed(weights, block, q, scaled_keys, key_size_);
      multiply_by_transposed(slopes, block, dout, values, value_size_);
      for (int64_t query = first; query < first + queries; ++query) {
        T* weight_row = weights + (query - first) * pitch_;
        T* slope_row = slopes + (query - first) * pitch_;
        const KeyRange seen = visible_to(head, query);
        add_mask(weight_row, head, query, seen);
        drop(slope_row, head, query, seen);
        differentiate(weight_row + seen.begin, slope_row + seen.begin, seen.size(), logsumexp[query],
                      row_dot(dout.row(query), out.row(query), value_size_));
        drop(weight_row, head, query, seen);
        clear_unseen(weight_row, keys, seen);
        clear_unseen(slope_row, keys, seen);
      }
      small_gemm<T>({keys.size(),
                     value_size_,
                     queries,
                     {weights + keys.begin, 1, pitch_},
                     dout.from_row(first),
                     dv.row(keys.begin),
                     dv.row_stride,
                     true});
      small_gemm<T>({keys.size(),
                     key_size_,
                     queries,
                     {slopes + keys.begin, 1, pitch_},
                     q.from_row(first),
                     dk.row(keys.begin),
                     dk.row_stride,
                     true});
      small_gemm<T>({queries,
                     key_size_,
                     keys.size(),
                     {slopes + keys.begin, pitch_},
                     k.from_row(keys.begin),
                     dq.row(first),
                     dq.row_stride});
    }
  }

  bool starts_group(int64_t job) const { return job % (group_ * blocks_) == 0; }

  /// A head's blocks are taken from its two ends in turn, so that equally many causal jobs are equally much work.
  Block block_of(int64_t job) const {
    const int64_t head = job / blocks_;
    const int64_t turn = job % blocks_;
    const int64_t first = (turn % 2 == 0 ? turn / 2 : blocks_ - 1 - turn / 2) * block_rows_;
    const int64_t end = std::min(queries_, first + block_rows_);
    return {head, first, end - first, {visible_to(head, first).begin, visible_to(head, end - 1).end}};
  }

  KeyRange visible_to(int64_t head, int64_t query) const { return visible_.of(head / q_.size(1), query); }

  void transpose_into(T* out, HeadMatrix<T> source, int64_t columns, double scale) const {
    transpose(out, pitch_, source.data, source.row_stride, keys_, columns);
    if (scale == 1) return;
    for (int64_t i = 0; i < columns; ++i) scale_row(out + i * pitch_, keys_, static_cast<T>(scale));
  }

  /// The block's rows of `left` times its keys' columns of `transposed`.
  void multiply_by_transposed(T* out, const Block& block, HeadMatrix<T> left, const T* transposed,
                              int64_t depth) const {
    const int64_t key = block.keys.begin;
    small_gemm<T>({block.queries,
                   block.keys.size(),
                   depth,
                   left.from_row(block.first),
                   {transposed + key, pitch_},
                   out + key,
                   pitch_});
  }

  /// Turns a query's scores for `keys` into its weights after dropout, and returns their logsumexp.
  T find_weights(T* scores, int64_t head, int64_t query, KeyRange keys) const {
    const KeyRange seen = visible_to(head, query);
    add_mask(scores, head, query, seen);
    const T logsumexp = normalise(scores + seen.begin, seen.size());
    drop(scores, head, query, seen);
    clear_unseen(scores, keys, seen);
    return logsumexp;
  }

  void add_mask(T* scores, int64_t head, int64_t query, KeyRange keys) const {
    if (!mask_.defined()) return;
    const HeadMatrix<T> mask(mask_, head);
    const T* added = mask.row(query);
    for (int64_t key = keys.begin; key < keys.end; ++key) scores[key] += added[key * mask.column_stride];
  }

  static void clear_unseen(T* row, KeyRange keys, KeyRange seen) {
    std::fill(row + keys.begin, row + seen.begin, T(0));
    std::fill(row + seen.end, row + keys.end, T(0));
  }

  static void add_rows(HeadMatrix<T> sums, HeadMatrix<T> terms, KeyRange rows, int64_t columns) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t column = 0; column < columns; ++column) sums.row(row)[column] += terms.row(row)[column];
    }
  }

  /// Applies any dropout to a query's weights, or to their gradients.
  void drop(T* row, int64_t head, int64_t query, KeyRange keys) const {
    if (!kept_.defined()) return;
    const T* kept = kept_.data<T>() + (head * queries_ + query) * keys_;
    const auto scale = static_cast<T>(rule_.dropout_scale);
    for (int64_t key = keys.begin; key < keys.end; ++key) row[key] = row[key] * kept[key] * scale;
  }

  /// Turns a query's scores into weights. Returns their logsumexp, or 0 if it sees no key.
  static T normalise(T* scores, int64_t keys) {
    const T top = row_max(scores, keys);
    if (top == -infinity<T>) {
      std::fill_n(scores, keys, T(0));
      return 0;
    }
    const T total = sum_of_exponentials(scores, keys, top, scores);
    scale_row(scores, keys, 1 / total);
    return top + std::log(total);
  }

  /// Turns a query's scores into weights, and the weights' gradients into those of its products with the keys.
  void differentiate(T* scores, T* slopes, int64_t keys, T logsumexp, T overlap) const {
    // Renormalising matters where a huge finite mask hides every key: logsumexp is then too coarse to hold log(keys).
    const T total = sum_of_exponentials(scores, keys, logsumexp, scores);
    const T correction = total == 0 ? 0 : 1 / total;
    const auto scale = static_cast<T>(rule_.scale);
    for_each_vector<T>(keys, [=](int64_t i, auto width) {
      const Vector<T> weights = load(scores + i, width) * correction;
      store(scores + i, weights, width);
      store(slopes + i, weights * (load(slopes + i, width) - overlap) * scale, width);
    });
  }

  op::AttentionRule rule_;
  Array q_;
  Array k_;
  Array v_;
  Array mask_;
  Array kept_;
  std::vector<KeyRange> documents_;
  int64_t group_ = q_.size(1) / k_.size(1);
  int64_t heads_ = q_.size(0) * q_.size(1);
  int64_t queries_ = q_.size(2);
  int64_t keys_ = k_.size(2);
  int64_t key_size_ = k_.size(3);
  int64_t value_size_ = v_.size(3);
  int64_t block_rows_ = std::min(queries_, queries_per_block);
  int64_t blocks_ = ceil_div(queries_, block_rows_);
  int64_t jobs_ = heads_ * blocks_;
  int threads_ = threads_for(jobs_, ceil_div(multiply_adds_per_thread, block_rows_ * keys_ * key_size_));
  VisibleKeys visible_{rule_.causal, rule_.query_offset, keys_, documents_.empty() ? nullptr : documents_.data()};
  /// Of scratch matrices with a column per key. An odd number of vectors spreads the rows over the cache's sets.
  int64_t pitch_ = round_up_to_vectors<T>(keys_) | lanes<T>;
};

template <class T>
void attention(const op::Attention& args) {
  Attention<T>(args.rule, args.in).forward(args.out, args.logsumexp.data<T>());
}

template <class T>
void attention_grad(const op::AttentionGrad& args) {
  Attention<T>(args.rule, args.in).backward(args);
}

}  // namespace

void run(const op::Attention& args, const Launch& /*work*/) {
  if (onednn::try_bf16(args)) return;
  run_widened(args, attention<float>, attention<double>);
}

void run(const op::AttentionGrad& args, const Launch& /*work*/) {
  if (onednn::try_bf16(args)) return;
  run_widened(args, attention_grad<float>, attention_grad<double>);
}

}  // namespace tessera::detail::cpu
