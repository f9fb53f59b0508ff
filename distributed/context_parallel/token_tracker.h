#pragma once

#include <cstdint>
#include <string_view>
#include <unordered_map>

#include "autograd/engine/sequence_split.h"
#include "core/dispatch/launch.h"
#include "core/ops/ops.h"

namespace tessera::detail {

/// Follows a rank's tokens through the launches of the model and the loss, and throws InputError at an operation whose
/// result would depend on how the sequence is split. It looks only at shapes and strides, so it launches nothing.
///
/// A storage is in one of three states:
/// - It holds tokens: its byte b belongs to token (b / stride) % count. Any view's token dimension follows from that.
/// - It is plain: it was not computed from tokens. Weights are plain, and so is an `arange`.
/// - It is unknown, which is never an error and spreads to results. That is the state of constants, and of what comes
///   from another rank, from backward, or from an operation that has no rule here.
class TokenTracker final : public TokenChecker, public LaunchObserver {
 public:
  TokenTracker(int64_t count, int64_t whole) : count_(count), whole_(whole) {}

  void mark(const Array& array, int dim) override;
  void check_view(std::string_view op, const Array& source, const Array& view) override;
  /// For an argument of attention that is about to be treated as split along `dim`.
  void require_tokens(const Array& array, int dim, std::string_view name);
  void on_launch(const Launch& work) override;

  bool has_refused() const { return has_refused_; }

 private:
  /// Where a view has the tokens.
  struct Place {
    enum class Kind : uint8_t { plain, unknown, some_tokens, all_tokens };

    Kind kind = Kind::plain;
    /// With all the tokens, index i along `dim` is token (i / inner) % count, as dimensions may have been flattened.
    int dim = 0;
    int64_t inner = 1;
    int64_t first_token = 0;

    bool has_all() const { return kind == Kind::all_tokens; }
    bool is_along(int other) const { return has_all() && dim == other; }
  };

  bool is_following() const;
  Place place_in(const Array& view, int64_t stride) const;
  Place place_of(const Array& view) const;
  void set_unknown(const Array& out);
  /// Gives `out` the state of an input whose dimensions it shares.
  void inherit(const Array& out, const Place& place);

  void follow(const Op& op);
  void follow_elementwise(const Op& op, const Array& out);
  void follow_rows(const Op& op, const Array& rows);
  void follow_reduction(const op::Reduce& reduce);
  void follow_gather(const op::Gather& gather);
  void follow_product(const op::Matmul& product);
  void follow_image(const Op& op, const Array& x, const Array& y, bool mixes_tokens);
  void follow_other(const Op& op);

  [[noreturn]] void refuse(std::string_view problem, std::string_view fix);
  [[noreturn]] void refuse_mixing(std::string_view what);

  int64_t count_;
  int64_t whole_;
  /// By the generation of a storage that is not plain: the bytes from one token to the next, or 0 if it is unknown.
  std::unordered_map<uint64_t, int64_t> strides_;
  bool has_refused_ = false;
};

}  // namespace tessera::detail
