#include <algorithm>
#include <array>
#include <initializer_list>
#include <vector>

#include "core/cpu/gemm/small_gemm.h"
#include "core/cpu/kernels.h"
#include "core/cpu/kernels/attention_operands.h"
#include "core/cpu/kernels/rows.h"
#include "core/cpu/onednn/onednn.h"
#include "core/portable/attention.h"

// A job is one block of one head's queries, and a thread holds the scores of one job at a time, for only the keys that
// the block can see. The products work on the thread's own copies of the head's matrices, which are padded to
// whole vectors and spread over the cache's sets. Each thread takes consecutive jobs, so it copies a group's keys once.
// The gradient recomputes the scores. With paired terms, the weights and their gradients are rounded to bf16.
namespace tessera::detail::cpu {
namespace {

constexpr int64_t queries_per_block = 72;
constexpr int64_t values_per_product = 64;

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

template <class Terms, class S = typename Terms::Element, class T = Wide<S>>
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

  void forward(const op::Attention& args) const {
    const Array& out = args.out;
    T* const logsumexp = args.logsumexp.data<T>();
    if constexpr (per_step == 1) {
      if (queries_ == 1) return decode(out, logsumexp);
    }
    const int64_t size =
        (key_size_ + block_rows_) * pitch_ + block_rows_ * key_pitch_ + (keys_ + block_rows_) * value_pitch_;
    const ThreadScratch<T> scratch(threads_, size);
    for_each_part(threads_, jobs_, [&](int part, int64_t begin, int64_t end) {
      std::fill_n(scratch[part], size, T(0));
      const Rows<T> scaled_keys{scratch[part], pitch_};
      const Rows<T> scores{scaled_keys.row(key_size_), pitch_};
      const Rows<T> q{scores.row(block_rows_), key_pitch_};
      const Rows<T> v{q.row(block_rows_), value_pitch_};
      const Rows<T> results{v.row(keys_), value_pitch_};
      for (int64_t job = begin; job < end; ++job) {
        const Block block = block_of(job);
        const auto [head, first, queries, keys] = block;
        if (job == begin || starts_group(job)) {
          read_keys(scaled_keys, head / group_);
          Head(v_, head / group_).read_across(v, 0, keys_in_use(head));
        }
        Head(q_, head).read_along(q, first, queries);
        multiply_by_transposed(scores, block, q, scaled_keys, key_size_);
        const NextJob next(*this, std::min(job + 1, end - 1), {&q_, &out}, {&k_, &v_});
        for (int64_t i = 0; i < queries; ++i) {
          next.prefetch(i);
          logsumexp[head * queries_ + first + i] = find_weights(scores.row(i), head, first + i, keys);
          round_along<Terms>(scores.row(i), keys.begin, keys.end);
        }
        sum_over_keys(results, block, scores, v, value_size_);
        Head(out, head).write(results, first, queries);
      }
    });
  }

  /// The heads of a group add to the same gradients of keys and values. Where threads share a group, each keeps its
  /// sums, and they are added up at the end.
  void backward(const op::AttentionGrad& args) const {
    const int64_t group_jobs = group_ * blocks_;
    const int64_t grads_size = keys_ * (key_pitch_ + value_pitch_);
    const ThreadScratch<T> scratch(threads_, backward_size());
    const ThreadScratch<T> started(threads_, grads_size);
    const ThreadScratch<T> joined(threads_, threads_ > 1 && group_jobs > 1 ? grads_size : 0);
    std::vector<int64_t> first_jobs(threads_ + 1, jobs_);
    for_each_part(threads_, jobs_, [&](int part, int64_t begin, int64_t end) {
      first_jobs[part] = begin;
      std::fill_n(scratch[part], backward_size(), T(0));
      for (int64_t job = begin; job < end;) {
        const int64_t group_end = std::min(end, (job / group_jobs + 1) * group_jobs);
        T* grads = starts_group(job) ? started[part] : joined[part];
        std::fill_n(grads, grads_size, T(0));
        backward_group(job, group_end, args, grads_at(grads), scratch[part]);
        if (group_end - job == group_jobs) write_grads(args, job / group_jobs, grads_at(grads), {0, keys_});
        job = group_end;
      }
    });
    if (std::ranges::all_of(first_jobs, [&](int64_t job) { return starts_group(job); })) return;
    parallel_for(keys_, row_grain(threads_ * key_size_), [&](int64_t begin, int64_t end) {
      GroupGrads sums;
      for (int part = 1; part < threads_; ++part) {
        if (starts_group(first_jobs[part])) continue;
        const int64_t group = first_jobs[part] / group_jobs;
        if (first_jobs[part - 1] <= group * group_jobs) sums = grads_at(started[part - 1]);
        add_rows(sums.dk, grads_at(joined[part]).dk, {begin, end});
        add_rows(sums.dv, grads_at(joined[part]).dv, {begin, end});
        if (first_jobs[part + 1] >= (group + 1) * group_jobs) write_grads(args, group, sums, {begin, end});
      }
    });
  }

 private:
  using Head = HeadMatrix<Terms>;
  static constexpr int64_t per_step = Terms::per_step;

  struct GroupGrads {
    Rows<T> dk;
    Rows<T> dv;
  };

  /// A head's rows lie far apart, so they are prefetched while the job before takes its exponentials.
  class NextJob {
   public:
    using Arrays = std::initializer_list<const Array*>;

    NextJob(const Attention& attention, int64_t job, Arrays by_query, Arrays by_key) {
      const Block block = attention.block_of(job);
      for (const Array* array : by_query) add(Head(*array, block.head), block.first);
      if (!attention.starts_group(job)) return;
      for (const Array* array : by_key) add(Head(*array, block.head / attention.group_), 0);
    }

    void prefetch(int64_t row) const {
      for (size_t i = 0; i < count_; ++i) prefetch_row(parts_[i].first + row * parts_[i].stride, parts_[i].columns);
    }

   private:
    struct Part {
      const S* first;
      int64_t stride;
      int64_t columns;
    };

    void add(const Head& head, int64_t row) { parts_[count_++] = {head.row(row), head.row_stride, head.columns}; }

    std::array<Part, 8> parts_;
    size_t count_ = 0;
  };

  /// One query would not repay copying the keys. A group's heads go together, so the cache is read once.
  void decode(const Array& out, T* logsumexp) const {
    const int64_t groups = heads_ / group_;
    const int threads = threads_for(groups, row_grain(keys_ * key_size_));
    const int64_t size = group_ * (pitch_ + key_pitch_ + value_pitch_);
    const ThreadScratch<T> scratch(threads, size + values_per_product * value_pitch_);
    const auto scale = static_cast<T>(rule_.scale);
    for_each_part(threads, groups, [&](int part, int64_t begin, int64_t end) {
      const Rows<T> scores{scratch[part], pitch_};
      const Rows<T> q{scores.row(group_), key_pitch_};
      const Rows<T> results{q.row(group_), value_pitch_};
      const Rows<T> widened{results.row(group_), value_pitch_};
      for (int64_t head = begin * group_; head < end * group_; head += group_) {
        const KeyRange keys = visible_to(head, 0);
        const Head k(k_, head / group_);
        for (int64_t i = 0; i < group_; ++i) Head(q_, head + i).read_along({q.row(i), 0}, 0, 1);
        for (int64_t key = keys.begin; key < keys.end; ++key) {
          for (int64_t i = 0; i < group_; ++i) scores.row(i)[key] = row_dot(q.row(i), k.row(key), key_size_) * scale;
        }
        for (int64_t i = 0; i < group_; ++i) logsumexp[head + i] = find_weights(scores.row(i), head + i, 0, keys);
        const Head v(v_, head / group_);
        // The product passes over its values several times, so it gets as many as stay in the L1 cache.
        for (int64_t key = keys.begin; key < keys.end; key += values_per_product) {
          const int64_t count = std::min(values_per_product, keys.end - key);
          Matrix<T> values = widened.from(0);
          if constexpr (is_narrow<S>) {
            v.read_across(widened, key, count);
          } else {
            values = {v.row(key), v.row_stride};
          }
          small_gemm<T>(
              {group_, value_size_, count, scores.from(0, key), values, results.data, results.pitch, key > keys.begin});
        }
        for (int64_t i = 0; i < group_; ++i) Head(out, head + i).write({results.row(i), 0}, 0, 1);
      }
    });
  }

  int64_t backward_size() const {
    return (key_size_ + value_size_ + 2 * block_rows_) * pitch_ + (keys_ + block_rows_) * key_pitch_ +
           block_rows_ * value_pitch_ + (per_step > 1 ? block_rows_ / per_step * (key_pitch_ + value_pitch_) : 0);
  }

  /// Runs the jobs [begin, end), which are of one group, and adds to `grads`.
  void backward_group(int64_t begin, int64_t end, const op::AttentionGrad& args, const GroupGrads& grads,
                      T* scratch) const {
    const int64_t group = begin / blocks_ / group_;
    const Rows<T> scaled_keys{scratch, pitch_};
    const Rows<T> values{scaled_keys.row(key_size_), pitch_};
    const Rows<T> weights{values.row(value_size_), pitch_};
    const Rows<T> slopes{weights.row(block_rows_), pitch_};
    const Rows<T> k{slopes.row(block_rows_), key_pitch_};
    const Rows<T> q{k.row(keys_), key_pitch_};
    const Rows<T> dout{q.row(block_rows_), value_pitch_};
    // Single terms need no second copy for the sums over queries.
    const Rows<T> q_across = per_step == 1 ? q : Rows<T>{dout.row(block_rows_), key_pitch_};
    const Rows<T> dout_across = per_step == 1 ? dout : Rows<T>{q_across.row(block_rows_ / per_step), value_pitch_};
    const Rows<T> weights_across{weights.data, per_step * pitch_};
    const Rows<T> slopes_across{per_step == 1 ? slopes.data : weights.row(1), per_step * pitch_};
    Head(k_, group).read_across(k, 0, keys_in_use(group * group_));
    read_keys(scaled_keys, group);
    Head(v_, group).read_transposed(values, keys_);

    for (int64_t job = begin; job < end; ++job) {
      const Block block = block_of(job);
      const auto [head, first, queries, keys] = block;
      const Head out(args.out, head);
      const Head out_grads(args.dout, head);
      const T* logsumexp = args.logsumexp.data<T>() + head * queries_;
      Head(q_, head).read_along(q, first, queries);
      out_grads.read_along(dout, first, queries);
      if constexpr (per_step > 1) {
        Head(q_, head).read_across(q_across, first, queries);
        out_grads.read_across(dout_across, first, queries);
      }
      multiply_by_transposed(weights, block, q, scaled_keys, key_size_);
      multiply_by_transposed(slopes, block, dout, values, value_size_);
      const NextJob next(*this, std::min(job + 1, jobs_ - 1), {&q_, &args.dout, &args.out, &args.dq},
                         {&k_, &v_, &args.dk, &args.dv});
      for (int64_t i = 0, query = first; i < queries; ++i, ++query) {
        next.prefetch(i);
        const KeyRange seen = visible_to(head, query);
        finish_scores(weights.row(i), head, query, seen);
        drop(slopes.row(i), head, query, seen);
        differentiate(weights.row(i) + seen.begin, slopes.row(i) + seen.begin, seen.size(), logsumexp[query],
                      row_dot(out_grads.row(query), out.row(query), value_size_));
        drop(weights.row(i), head, query, seen);
        clear_unseen(weights.row(i), keys, seen);
        clear_unseen(slopes.row(i), keys, seen);
        if (i % 2 == 1 || i + 1 == queries) pair_up(weights, slopes, i, keys);
      }
      multiply({grads.dv.row(keys.begin), value_pitch_}, keys.size(), value_size_, queries,
               weights_across.from(0, keys.begin).transposed(), dout_across.from(0), true);
      multiply({grads.dk.row(keys.begin), key_pitch_}, keys.size(), key_size_, queries,
               slopes_across.from(0, keys.begin).transposed(), q_across.from(0), true);
      // The queries are no longer needed, so their gradients take their place.
      sum_over_keys(q, block, slopes, k, key_size_);
      Head(args.dq, head).write(q, first, queries);
    }
  }

  /// With paired terms, rounds the pair of queries that ends at row `last`, which may be alone. Their two rows of
  /// weights take the steps across both matrices, and the slopes become steps along their rows.
  static void pair_up([[maybe_unused]] Rows<T> weights, [[maybe_unused]] Rows<T> slopes, [[maybe_unused]] int64_t last,
                      [[maybe_unused]] KeyRange keys) {
    if constexpr (per_step > 1) {
      const int64_t first = last - last % 2;
      const auto second = [&](Rows<T> rows) { return last > first ? rows.row(last) : nullptr; };
      round_across<Terms, T>(weights.row(first), weights.row(first), second(weights), keys.begin, keys.end);
      round_across<Terms, T>(weights.row(first + 1), slopes.row(first), second(slopes), keys.begin, keys.end);
      for (int64_t i = first; i <= last; ++i) round_along<Terms>(slopes.row(i), keys.begin, keys.end);
    }
  }

  GroupGrads grads_at(T* memory) const { return {{memory, key_pitch_}, {memory + keys_ * key_pitch_, value_pitch_}}; }

  static void write_grads(const op::AttentionGrad& args, int64_t group, const GroupGrads& grads, KeyRange keys) {
    Head(args.dk, group).write({grads.dk.row(keys.begin), grads.dk.pitch}, keys.begin, keys.size());
    Head(args.dv, group).write({grads.dv.row(keys.begin), grads.dv.pitch}, keys.begin, keys.size());
  }

  /// An odd number of cache lines spreads the rows over the cache's sets.
  static int64_t pitch_for(int64_t columns) {
    constexpr int64_t line = cache_line_bytes / sizeof(T);
    return (ceil_div(columns, line) | 1) * line;
  }

  bool starts_group(int64_t job) const { return job % (group_ * blocks_) == 0; }

  /// A head's blocks are taken from its two ends in turn, so that equally many causal jobs are equally much work.
  Block block_of(int64_t job) const {
    const int64_t head = job / blocks_;
    const int64_t turn = job % blocks_;
    const int64_t first = (turn % 2 == 0 ? turn / 2 : blocks_ - 1 - turn / 2) * block_rows_;
    const int64_t end = std::min(queries_, first + block_rows_);
    const int64_t first_key = visible_to(head, first).begin / per_step * per_step;
    return {head, first, end - first, {first_key, visible_to(head, end - 1).end}};
  }

  KeyRange visible_to(int64_t head, int64_t query) const { return visible_.of(head / q_.size(1), query); }

  /// A cache may hold anything after these keys, and a zero weight would not cancel a NaN that shares a step with one.
  int64_t keys_in_use(int64_t head) const { return visible_to(head, queries_ - 1).end; }

  /// Widened keys take the scale, which saves a pass over the scores.
  void read_keys(Rows<T> out, int64_t group) const {
    Head(k_, group).read_transposed(out, keys_);
    if (per_step == 1 && rule_.scale != 1) scale_row(out.data, key_size_ * out.pitch, static_cast<T>(rule_.scale));
  }

  /// The columns are rounded up to whole vectors, for which the rows have room.
  static void multiply(Rows<T> out, int64_t rows, int64_t columns, int64_t depth, Matrix<T> left, Matrix<T> right,
                       bool accumulate = false) {
    const Product<T> product{
        rows, round_up_to_vectors<T>(columns), steps_for<Terms>(depth), left, right, out.data, out.pitch, accumulate};
    if constexpr (per_step == 1) {
      small_gemm(product);
    } else {
      small_paired_gemm(product);
    }
  }

  /// For each of the block's queries, the sum of its keys' `rows` times their `factors`.
  static void sum_over_keys(Rows<T> out, const Block& block, Rows<T> factors, Rows<T> rows, int64_t columns) {
    const int64_t step = block.keys.begin / per_step;
    multiply(out, block.queries, columns, block.keys.size(), factors.from(0, step), rows.from(step));
  }

  /// The block's rows, `left`, times its keys' columns of `transposed`.
  static void multiply_by_transposed(Rows<T> result, const Block& block, Rows<T> left, Rows<T> transposed,
                                     int64_t depth) {
    const int64_t key = block.keys.begin;
    multiply({result.data + key, result.pitch}, block.queries, block.keys.size(), depth, left.from(0),
             transposed.from(0, key));
  }

  /// Turns a query's scores for `keys` into its weights after dropout, and returns their logsumexp.
  T find_weights(T* scores, int64_t head, int64_t query, KeyRange keys) const {
    const KeyRange seen = visible_to(head, query);
    finish_scores(scores, head, query, seen);
    const T logsumexp = normalise(scores + seen.begin, seen.size());
    drop(scores, head, query, seen);
    clear_unseen(scores, keys, seen);
    return logsumexp;
  }

  /// Applies the mask, and the scale if the keys do not have it.
  void finish_scores(T* scores, int64_t head, int64_t query, KeyRange keys) const {
    if constexpr (per_step > 1) scale_row(scores + keys.begin, keys.size(), static_cast<T>(rule_.scale));
    if (!mask_.defined()) return;
    const S* added = Head(mask_, head).row(query);
    const int64_t stride = mask_.stride(3);
    if (stride != 1) {
      for (int64_t key = keys.begin; key < keys.end; ++key) scores[key] += T(added[key * stride]);
      return;
    }
    for_each_vector<T>(keys.size(), [=](int64_t i, auto width) {
      store(scores + keys.begin + i, load(scores + keys.begin + i) + load_wide(added + keys.begin + i, width));
    });
  }

  static void clear_unseen(T* row, KeyRange keys, KeyRange seen) {
    std::fill(row + keys.begin, row + seen.begin, T(0));
    std::fill(row + seen.end, row + keys.end, T(0));
  }

  static void add_rows(Rows<T> sums, Rows<T> terms, KeyRange rows) {
    for (int64_t i = rows.begin * sums.pitch; i < rows.end * sums.pitch; ++i) sums.data[i] += terms.data[i];
  }

  /// Applies any dropout to a query's weights, or to their gradients.
  void drop(T* row, int64_t head, int64_t query, KeyRange keys) const {
    if (!kept_.defined()) return;
    const S* kept = kept_.data<S>() + (head * queries_ + query) * keys_ + keys.begin;
    const auto scale = static_cast<T>(rule_.dropout_scale);
    for_each_vector<T>(keys.size(), [=](int64_t i, auto width) {
      store(row + keys.begin + i, load(row + keys.begin + i) * load_wide(kept + i, width) * scale);
    });
  }

  /// Extends scores to whole vectors with -inf, so that no later pass needs a mask. Returns their new number.
  static int64_t pad_scores(T* scores, int64_t keys) {
    const int64_t whole = keys / lanes<T> * lanes<T>;
    if (whole == keys) return keys;
    store(scores + whole, keep_lanes(load(scores + whole), keys - whole, -infinity<T>));
    return whole + lanes<T>;
  }

  /// Turns a query's scores into weights. Returns their logsumexp, or 0 if it sees no key.
  static T normalise(T* scores, int64_t keys) {
    keys = pad_scores(scores, keys);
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
    keys = pad_scores(scores, keys);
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
  int64_t block_rows_ = std::min(steps_for<Terms>(queries_) * per_step, queries_per_block);
  int64_t blocks_ = ceil_div(queries_, block_rows_);
  int64_t jobs_ = heads_ * blocks_;
  int threads_ = threads_for(jobs_, ceil_div(multiply_adds_per_thread, block_rows_ * keys_ * key_size_));
  VisibleKeys visible_{rule_.causal, rule_.query_offset, keys_, documents_.empty() ? nullptr : documents_.data()};
  /// Of scratch matrices with a column per key. With documents, a vector may start at any key.
  int64_t pitch_ = pitch_for(documents_.empty() ? keys_ : keys_ + lanes<T> - 1);
  int64_t key_pitch_ = pitch_for(key_size_);
  int64_t value_pitch_ = pitch_for(value_size_);
};

/// Calls `body` with the attention that suits the inputs, unless oneDNN takes them.
template <class Args, class Body>
void with_attention(const Args& args, const Body& body) {
  const op::AttentionInputs& in = args.in;
#ifdef TESSERA_HAS_PAIRED_TERMS
  // Shorter products do not repay rounding their operands.
  constexpr int64_t least_length = 32;
  if (in.q.dtype() == DType::bf16 && std::min(in.q.size(2), in.k.size(2)) >= least_length && multiplies_pairs()) {
    return body(Attention<PairedTerms>(args.rule, in));
  }
#endif
  if (onednn::try_bf16(args)) return;
  with_floating_element(in.q.dtype(), [&]<class S>() { body(Attention<WideTerms<S>>(args.rule, in)); });
}

}  // namespace

void run(const op::Attention& args, const Launch& /*work*/) {
  with_attention(args, [&](const auto& attention) { attention.forward(args); });
}

void run(const op::AttentionGrad& args, const Launch& /*work*/) {
  with_attention(args, [&](const auto& attention) { attention.backward(args); });
}

}  // namespace tessera::detail::cpu
