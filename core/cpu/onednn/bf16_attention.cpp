#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <vector>

#include "core/cpu/kernels/rows.h"
#include "core/cpu/onednn/onednn.h"
#include "core/cpu/onednn/serial_product.h"
#include "core/portable/attention.h"

// FlashAttention's algorithm, on the bf16 instructions. A thread works on one block of queries and one of keys at a
// time. Blocks are padded with zeros to one size, so a few oneDNN kernels serve every length. Scores, softmax and sums
// are in f32, and the weights and their gradients are rounded to bf16 for the products that follow.
namespace tessera::detail::cpu::onednn {
namespace {

/// With fewer queries or keys, padding and the cost of each call would use up the gain.
constexpr int64_t least_length = 256;
constexpr int64_t largest_block = 128;

bool suits(const op::AttentionInputs& in) {
  return in.q.dtype() == DType::bf16 && !in.mask.defined() && !in.kept.defined() &&
         std::min(in.q.size(2), in.k.size(2)) >= least_length && in.k.size(3) % tile_width == 0 &&
         in.v.size(3) % tile_width == 0 && bf16_instructions() != Bf16Instructions::none;
}

/// Divides a length into equal blocks of whole AMX tiles, with little padding.
struct Blocks {
  explicit Blocks(int64_t total) : length(total) {}

  /// The block's rows that are not padding.
  KeyRange operator[](int64_t block) const { return {block * size, std::min(length, (block + 1) * size)}; }

  int64_t length;
  int64_t size = ceil_div(ceil_div(length, ceil_div(length, largest_block)), tile_width) * tile_width;
  int64_t count = ceil_div(length, size);
};

/// The rows of a bf16 array [B, H, rows, columns], whose heads are numbered through the batch.
class Heads {
 public:
  explicit Heads(const Array& array)
      : data_(array.data<BFloat16>()), shape_(array.shape()), strides_(array.strides()) {}

  /// Copies `rows` to a dense block of `size` rows.
  void gather(BFloat16* block, int64_t size, int64_t head, KeyRange rows) const {
    const int64_t columns = shape_[3];
    for (int64_t i = 0; i < rows.size(); ++i) std::copy_n(row(head, rows.begin + i), columns, block + i * columns);
    std::fill(block + rows.size() * columns, block + size * columns, BFloat16{});
  }

  /// Rounds dense `values` into `rows`.
  void scatter(int64_t head, KeyRange rows, const float* values) const {
    round_(row(head, rows.begin), {strides_[2]}, values, {shape_[3]}, {rows.size(), shape_[3]});
  }

  BFloat16* row(int64_t head, int64_t index) const {
    return data_ + head / shape_[1] * strides_[0] + head % shape_[1] * strides_[1] + index * strides_[2];
  }

 private:
  BFloat16* data_;
  Shape shape_;
  Shape strides_;
  CopyTile round_ = tile_copier(DType::bf16, DType::f32);
};

class BlockedAttention {
 public:
  BlockedAttention(const op::AttentionRule& rule, const op::AttentionInputs& in)
      : rule_(rule), in_(in), documents_(in.positions.defined() ? in.positions.numel() : 0) {
    for (int64_t first = 0; first < std::ssize(documents_); first += keys_.length)
      find_documents(in.positions.data<int64_t>() + first, keys_.length, {0, keys_.length}, documents_.data() + first);
  }

  /// A job is one block of one head's queries. Its softmax is online: a larger score rescales what has been summed.
  bool forward(const Heads& out, float* logsumexp) const {
    const int64_t jobs = heads_ * queries_.count;
    const int threads = threads_for(jobs, 1);
    SerialProduct find_scores({queries_.size, keys_.size, key_size_, false, true}, threads);
    SerialProduct add_values({queries_.size, value_size_, keys_.size, false, false, true}, threads);
    if (!find_scores || !add_values) return false;
    const ThreadScratch<BFloat16> q(threads, queries_.size * key_size_);
    const ThreadScratch<BFloat16> k(threads, keys_.size * key_size_);
    const ThreadScratch<BFloat16> v(threads, keys_.size * value_size_);
    const ThreadScratch<BFloat16> weights(threads, pairs_);
    const ThreadScratch<float> scores(threads, pairs_);
    const ThreadScratch<float> sums(threads, queries_.size * value_size_);

    for_each_part(threads, jobs, [&](int part, int64_t begin, int64_t end) {
      for (int64_t job = begin; job < end; ++job) {
        // A head's blocks are taken from its two ends in turn, so that equally many causal jobs are equally much work.
        const int64_t head = job / queries_.count;
        const int64_t turn = job % queries_.count;
        const KeyRange rows = queries_[turn % 2 == 0 ? turn / 2 : queries_.count - 1 - turn / 2];
        std::array<RunningSoftmax, largest_block> softmax;
        q_.gather(q[part], queries_.size, head, rows);
        std::fill_n(sums[part], queries_.size * value_size_, 0.0F);
        for (int64_t block = 0; block < keys_.count; ++block) {
          const KeyRange columns = keys_[block];
          if (!meet(head, rows, columns)) continue;
          k_.gather(k[part], keys_.size, head / group_, columns);
          v_.gather(v[part], keys_.size, head / group_, columns);
          find_scores(part, q[part], k[part], scores[part]);
          for (int64_t i = 0; i < queries_.size; ++i) {
            float* row = scores[part] + i * keys_.size;
            const KeyRange seen = seen_in(head, rows.begin + i, columns);
            scale_row(row + seen.begin, seen.size(), scale_);
            const float factor = softmax[i].add(row + seen.begin, seen.size());
            if (factor != 1) scale_row(sums[part] + i * value_size_, value_size_, factor);
            clear_unseen(row, seen);
          }
          round_pairs(weights[part], scores[part]);
          add_values(part, weights[part], v[part], sums[part]);
        }
        for (int64_t i = 0; i < rows.size(); ++i) {
          const auto [top, total] = softmax[i];
          scale_row(sums[part] + i * value_size_, value_size_, total == 0 ? 0 : 1 / total);
          logsumexp[head * queries_.length + rows.begin + i] = total == 0 ? 0 : top + std::log(total);
        }
        out.scatter(head, rows, sums[part]);
      }
    });
    find_scores.check();
    add_values.check();
    return true;
  }

  /// A job is one head, with gradients of the keys and values of its own. Those of a group are added up afterwards.
  bool backward(const op::AttentionGrad& args) const {
    const int threads = threads_for(heads_, 1);
    SerialProduct find_scores({queries_.size, keys_.size, key_size_, false, true}, threads);
    SerialProduct find_slopes({queries_.size, keys_.size, value_size_, false, true}, threads);
    SerialProduct add_dq({queries_.size, key_size_, keys_.size, false, false, true}, threads);
    SerialProduct add_dk({keys_.size, key_size_, queries_.size, true, false, true}, threads);
    SerialProduct add_dv({keys_.size, value_size_, queries_.size, true, false, true}, threads);
    if (!find_scores || !find_slopes || !add_dq || !add_dk || !add_dv) return false;
    const ThreadScratch<BFloat16> q(threads, queries_.size * key_size_);
    const ThreadScratch<BFloat16> dout(threads, queries_.size * value_size_);
    const ThreadScratch<BFloat16> k(threads, keys_.size * key_size_);
    const ThreadScratch<BFloat16> v(threads, keys_.size * value_size_);
    const ThreadScratch<BFloat16> rounded(threads, pairs_);
    const ThreadScratch<float> weights(threads, pairs_);
    const ThreadScratch<float> slopes(threads, pairs_);
    const ThreadScratch<float> dq(threads, queries_.size * key_size_);
    const int64_t padded_keys = keys_.count * keys_.size;
    const ThreadScratch<float> dk(static_cast<int>(heads_), padded_keys * key_size_);
    const ThreadScratch<float> dv(static_cast<int>(heads_), padded_keys * value_size_);
    const Heads outputs(args.out);
    const Heads output_grads(args.dout);
    const Heads query_grads(args.dq);
    const float* logsumexp = args.logsumexp.data<float>();

    const auto run_block = [&](int part, int head, KeyRange rows) {
      std::array<float, largest_block> overlaps{};
      for (int64_t i = 0; i < rows.size(); ++i)
        overlaps[i] = dot(output_grads.row(head, rows.begin + i), outputs.row(head, rows.begin + i));
      q_.gather(q[part], queries_.size, head, rows);
      output_grads.gather(dout[part], queries_.size, head, rows);
      std::fill_n(dq[part], queries_.size * key_size_, 0.0F);
      for (int64_t block = 0; block < keys_.count; ++block) {
        const KeyRange columns = keys_[block];
        if (!meet(head, rows, columns)) continue;
        k_.gather(k[part], keys_.size, head / group_, columns);
        v_.gather(v[part], keys_.size, head / group_, columns);
        find_scores(part, q[part], k[part], weights[part]);
        find_slopes(part, dout[part], v[part], slopes[part]);
        for (int64_t i = 0; i < queries_.size; ++i) {
          const KeyRange seen = seen_in(head, rows.begin + i, columns);
          const float shift = i < rows.size() ? logsumexp[head * queries_.length + rows.begin + i] : 0;
          differentiate(weights[part] + i * keys_.size, slopes[part] + i * keys_.size, seen, shift, overlaps[i]);
        }
        round_pairs(rounded[part], weights[part]);
        add_dv(part, rounded[part], dout[part], dv[head] + columns.begin * value_size_);
        round_pairs(rounded[part], slopes[part]);
        add_dk(part, rounded[part], q[part], dk[head] + columns.begin * key_size_);
        add_dq(part, rounded[part], k[part], dq[part]);
      }
      query_grads.scatter(head, rows, dq[part]);
    };
    for_each_part(threads, heads_, [&](int part, int64_t begin, int64_t end) {
      for (auto head = static_cast<int>(begin); head < end; ++head) {
        std::fill_n(dk[head], padded_keys * key_size_, 0.0F);
        std::fill_n(dv[head], padded_keys * value_size_, 0.0F);
        for (int64_t block = 0; block < queries_.count; ++block) run_block(part, head, queries_[block]);
      }
    });
    for (const SerialProduct* product : {&find_scores, &find_slopes, &add_dq, &add_dk, &add_dv}) product->check();
    sum_groups(Heads(args.dk), dk, key_size_);
    sum_groups(Heads(args.dv), dv, value_size_);
    return true;
  }

 private:
  struct RunningSoftmax {
    float top = -infinity<float>;
    float total = 0;

    /// Turns more scores into exp(score - top). Returns the factor that the earlier terms need.
    float add(float* scores, int64_t count) {
      const float new_top = larger(row_max(scores, count), top);
      if (new_top == -infinity<float>) {
        std::fill_n(scores, count, 0.0F);
        return 1;
      }
      const float factor = new_top == top ? 1 : std::exp(top - new_top);
      total = total * factor + sum_of_exponentials(scores, count, new_top, scores);
      top = new_top;
      return factor;
    }
  };

  KeyRange visible_to(int64_t head, int64_t query) const { return visible_.of(head / heads_per_sample_, query); }

  /// Whether any of the queries sees any of the keys.
  bool meet(int64_t head, KeyRange queries, KeyRange keys) const {
    return visible_to(head, queries.begin).begin < keys.end && keys.begin < visible_to(head, queries.end - 1).end;
  }

  /// The columns of a block of keys that a query sees. Padding sees none.
  KeyRange seen_in(int64_t head, int64_t query, KeyRange keys) const {
    if (query >= queries_.length) return {0, 0};
    const KeyRange seen = visible_to(head, query);
    return {std::clamp(seen.begin, keys.begin, keys.end) - keys.begin,
            std::clamp(seen.end, keys.begin, keys.end) - keys.begin};
  }

  void clear_unseen(float* row, KeyRange seen) const {
    std::fill(row, row + seen.begin, 0.0F);
    std::fill(row + seen.end, row + keys_.size, 0.0F);
  }

  void round_pairs(BFloat16* out, const float* values) const { round_(out, {}, values, {}, {1, pairs_}); }

  float dot(const BFloat16* a, const BFloat16* b) const {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < value_size_; ++i) sum += convert<float>(a[i]) * convert<float>(b[i]);
    return sum;
  }

  /// Turns a query's products with the keys into weights, and the weights' gradients into those of the products.
  void differentiate(float* weights, float* slopes, KeyRange seen, float logsumexp, float overlap) const {
    scale_row(weights + seen.begin, seen.size(), scale_);
    sum_of_exponentials(weights + seen.begin, seen.size(), logsumexp, weights + seen.begin);
    for (int64_t i = seen.begin; i < seen.end; ++i) slopes[i] = weights[i] * (slopes[i] - overlap) * scale_;
    clear_unseen(weights, seen);
    clear_unseen(slopes, seen);
  }

  void sum_groups(const Heads& out, const ThreadScratch<float>& by_head, int64_t columns) const {
    parallel_for(heads_ / group_ * keys_.count, 1, [&](int64_t begin, int64_t end) {
      for (int64_t job = begin; job < end; ++job) {
        const auto first = static_cast<int>(job / keys_.count * group_);
        const KeyRange rows = keys_[job % keys_.count];
        float* sums = by_head[first] + rows.begin * columns;
        for (int head = first + 1; head < first + group_; ++head)
          std::transform(sums, sums + rows.size() * columns, by_head[head] + rows.begin * columns, sums, std::plus<>());
        out.scatter(first / group_, rows, sums);
      }
    });
  }

  op::AttentionRule rule_;
  op::AttentionInputs in_;
  std::vector<KeyRange> documents_;
  Heads q_{in_.q};
  Heads k_{in_.k};
  Heads v_{in_.v};
  Blocks queries_{in_.q.size(2)};
  Blocks keys_{in_.k.size(2)};
  int64_t pairs_ = queries_.size * keys_.size;
  int64_t heads_per_sample_ = in_.q.size(1);
  int64_t heads_ = in_.q.size(0) * heads_per_sample_;
  int64_t group_ = heads_per_sample_ / in_.k.size(1);
  int64_t key_size_ = in_.k.size(3);
  int64_t value_size_ = in_.v.size(3);
  float scale_ = static_cast<float>(rule_.scale);
  VisibleKeys visible_{rule_.causal, rule_.query_offset, keys_.length,
                       documents_.empty() ? nullptr : documents_.data()};
  CopyTile round_ = tile_copier(DType::bf16, DType::f32);
};

}  // namespace

bool try_bf16(const op::Attention& args) {
  return suits(args.in) && BlockedAttention(args.rule, args.in).forward(Heads(args.out), args.logsumexp.data<float>());
}

bool try_bf16(const op::AttentionGrad& args) {
  return suits(args.in) && BlockedAttention(args.rule, args.in).backward(args);
}

}  // namespace tessera::detail::cpu::onednn
