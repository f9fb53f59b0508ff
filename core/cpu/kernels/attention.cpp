#include "core/cpu/gemm/small_gemm.h"
#include "core/cpu/kernels.h"
#include "core/cpu/kernels/rows.h"
#include "core/cpu/transpose.h"
#include "core/cpu/widen.h"

// A thread takes one head at a time, and holds the scores of one block of its queries. The gradient recomputes them,
// and gives one thread all the heads that share keys, since they add to the same gradients.
namespace tessera::detail::cpu {
namespace {

constexpr int64_t queries_per_block = 72;

/// One head's matrix in an array [B, H, rows, columns]; null for an undefined array.
template <class T>
struct HeadMatrix {
  T* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  HeadMatrix(const Array& array, int64_t head) {
    if (!array.defined()) return;
    data = array.data<T>() + head / array.size(1) * array.stride(0) + head % array.size(1) * array.stride(1);
    row_stride = array.stride(2);
    column_stride = array.stride(3);
  }

  T* row(int64_t index) const { return data + index * row_stride; }
  Matrix<T> from_row(int64_t index) const { return {row(index), row_stride, 1}; }
};

/// The queries [first, first + queries), which see no key past the first `keys`.
struct Block {
  int64_t first;
  int64_t queries;
  int64_t keys;
};

template <class T>
class Attention {
 public:
  Attention(const op::AttentionRule& rule, const op::AttentionInputs& in)
      : rule_(rule), q_(in.q), k_(in.k), v_(in.v), mask_(in.mask), kept_(in.kept) {}

  void forward(const Array& out, T* logsumexp) const {
    const int64_t jobs = heads_ * blocks_;
    const int threads = threads_for(jobs, ceil_div(multiply_adds_per_thread, block_rows_ * keys_ * key_size_));
    const ThreadScratch<T> scratch(threads, (key_size_ + block_rows_) * pitch_);
    for_each_part(threads, jobs, [&](int part, int64_t begin, int64_t end) {
      T* scaled_keys = scratch[part];
      T* scores = scaled_keys + key_size_ * pitch_;
      for (int64_t job = begin; job < end; ++job) {
        const int64_t head = job / blocks_;
        if (job == begin || job % blocks_ == 0)
          transpose_into(scaled_keys, {k_, head / group_}, key_size_, rule_.scale);
        const Block block = block_at(job % blocks_);
        find_scores(scores, head, block, scaled_keys);
        for (int64_t i = 0; i < block.queries; ++i) {
          logsumexp[head * queries_ + block.first + i] = normalise(scores + i * pitch_, block.keys);
          drop(scores + i * pitch_, head, block.first + i, block.keys);
        }
        const HeadMatrix<T> result(out, head);
        small_gemm<T>({block.queries,
                       value_size_,
                       block.keys,
                       {scores, pitch_},
                       HeadMatrix<T>(v_, head / group_).from_row(0),
                       result.row(block.first),
                       result.row_stride});
      }
    });
  }

  void backward(const op::AttentionGrad& args) const {
    const int64_t groups = heads_ / group_;
    const int threads = threads_for(groups, ceil_div(multiply_adds_per_thread, group_ * queries_ * keys_ * key_size_));
    const ThreadScratch<T> scratch(threads, (key_size_ + value_size_ + 2 * block_rows_) * pitch_);
    for_each_part(threads, groups, [&](int part, int64_t begin, int64_t end) {
      for (int64_t head = begin * group_; head < end * group_; ++head) {
        backward_head(head, args, scratch[part]);
      }
    });
  }

 private:
  void backward_head(int64_t head, const op::AttentionGrad& args, T* scratch) const {
    const HeadMatrix<T> dout(args.dout, head);
    const HeadMatrix<T> out(args.out, head);
    const T* logsumexp = args.logsumexp.data<T>() + head * queries_;
    const HeadMatrix<T> q(q_, head);
    const HeadMatrix<T> k(k_, head / group_);
    const HeadMatrix<T> dq(args.dq, head);
    const HeadMatrix<T> dk(args.dk, head / group_);
    const HeadMatrix<T> dv(args.dv, head / group_);
    T* scaled_keys = scratch;
    T* values = scaled_keys + key_size_ * pitch_;
    T* weights = values + value_size_ * pitch_;
    T* slopes = weights + block_rows_ * pitch_;
    // The group's first block overwrites the gradients of the keys that it sees, and later blocks add to them.
    const bool starts_group = head % group_ == 0;
    if (starts_group) {
      transpose_into(scaled_keys, k, key_size_, rule_.scale);
      transpose_into(values, {v_, head / group_}, value_size_, 1);
      for (int64_t key = block_at(0).keys; key < keys_; ++key) {
        std::fill_n(dk.row(key), key_size_, T(0));
        std::fill_n(dv.row(key), value_size_, T(0));
      }
    }

    for (int64_t index = 0; index < blocks_; ++index) {
      const Block block = block_at(index);
      const auto [first, queries, keys] = block;
      find_scores(weights, head, block, scaled_keys);
      small_gemm<T>({queries, keys, value_size_, dout.from_row(first), {values, pitch_}, slopes, pitch_});
      for (int64_t i = 0; i < queries; ++i) {
        const T overlap = row_dot(dout.row(first + i), out.row(first + i), value_size_);
        drop(slopes + i * pitch_, head, first + i, keys);
        differentiate(weights + i * pitch_, slopes + i * pitch_, keys, logsumexp[first + i], overlap);
        drop(weights + i * pitch_, head, first + i, keys);
      }
      const bool adds = index > 0 || !starts_group;
      small_gemm<T>(
          {keys, value_size_, queries, {weights, 1, pitch_}, dout.from_row(first), dv.data, dv.row_stride, adds});
      small_gemm<T>({keys, key_size_, queries, {slopes, 1, pitch_}, q.from_row(first), dk.data, dk.row_stride, adds});
      small_gemm<T>({queries, key_size_, keys, {slopes, pitch_}, k.from_row(0), dq.row(first), dq.row_stride});
    }
  }

  Block block_at(int64_t index) const {
    const int64_t first = index * block_rows_;
    const int64_t end = std::min(queries_, first + block_rows_);
    return {first, end - first, rule_.causal ? std::min(keys_, end) : keys_};
  }

  void transpose_into(T* out, HeadMatrix<T> source, int64_t columns, double scale) const {
    transpose(out, pitch_, source.data, source.row_stride, keys_, columns);
    if (scale == 1) return;
    for (int64_t i = 0; i < columns; ++i) scale_row(out + i * pitch_, keys_, static_cast<T>(scale));
  }

  void find_scores(T* scores, int64_t head, Block block, const T* scaled_keys) const {
    small_gemm<T>({block.queries,
                   block.keys,
                   key_size_,
                   HeadMatrix<T>(q_, head).from_row(block.first),
                   {scaled_keys, pitch_},
                   scores,
                   pitch_});
    const HeadMatrix<T> mask(mask_, head);
    for (int64_t query = block.first; query < block.first + block.queries; ++query, scores += pitch_) {
      const int64_t visible = rule_.causal ? std::min(block.keys, query + 1) : block.keys;
      std::fill(scores + visible, scores + block.keys, -infinity<T>);
      if (mask.data == nullptr) continue;
      const T* added = mask.row(query);
      for (int64_t key = 0; key < visible; ++key) scores[key] += added[key * mask.column_stride];
    }
  }

  /// Applies any dropout to a query's weights, or to their gradients.
  void drop(T* row, int64_t head, int64_t query, int64_t keys) const {
    if (!kept_.defined()) return;
    const T* kept = kept_.data<T>() + (head * queries_ + query) * keys_;
    const auto scale = static_cast<T>(rule_.dropout_scale);
    for_each_vector<T>(keys, [=](int64_t i, auto width) {
      store(row + i, load(row + i, width) * load(kept + i, width) * scale, width);
    });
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
  int64_t group_ = q_.size(1) / k_.size(1);
  int64_t heads_ = q_.size(0) * q_.size(1);
  int64_t queries_ = q_.size(2);
  int64_t keys_ = k_.size(2);
  int64_t key_size_ = k_.size(3);
  int64_t value_size_ = v_.size(3);
  int64_t block_rows_ = std::min(queries_, queries_per_block);
  int64_t blocks_ = ceil_div(queries_, block_rows_);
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

void run(const op::Attention& args, const Launch& /*work*/) { run_widened(args, attention<float>, attention<double>); }

void run(const op::AttentionGrad& args, const Launch& /*work*/) {
  run_widened(args, attention_grad<float>, attention_grad<double>);
}

}  // namespace tessera::detail::cpu
