#pragma once

#include "autograd/ops.h"
#include "tests/support/test.h"
#include "tests/tools/sandbox.h"

namespace tessera::test {

struct Bounds {
  double losses;
  double update;
};

inline constexpr Bounds in_fp64{1e-8, 1e-8};
inline constexpr Bounds in_fp32{1e-4, 1e-2};
inline constexpr Bounds in_fp16{1e-2, 0.1};

inline const std::string one_rank = " --ranks 1 --tp 1 --pp 1 --zero 0 --mode eager";

/// A run on one rank, for other layouts to match.
class Reference {
 public:
  Reference(const Sandbox& box, std::string command) : box_(box), command_(std::move(command)) {
    run(one_rank + " --steps 1 --lr 0 --eval-batches 0");
    start_ = box.weights("run");
    metrics_ = run(one_rank);
    update_ = update();
  }

  void require_match(const std::string& flags, Bounds bounds, const std::string& launcher = "") const {
    INFO(command_ << " " << flags);
    const std::vector<json> metrics = run(" " + flags, launcher);
    REQUIRE(metrics.size() == metrics_.size());
    const auto error_in = [&](const std::string& key) {
      return relative_error(from_vector(column(metrics, key)), from_vector(column(metrics_, key)));
    };
    CHECK(error_in("loss") <= bounds.losses);
    CHECK(error_in("test_loss") <= bounds.losses);
    CHECK(error_in("grad_norm") <= bounds.update);
    CHECK(relative_error(update(), update_) <= bounds.update);
    CHECK(box_.summary("run")["skipped_steps"] == 0);
  }

 private:
  std::vector<json> run(const std::string& flags, const std::string& launcher = "") const {
    std::filesystem::remove_all(box_ / "run");
    const Result result = box_.run(command_ + " --checkpoint-every 0 --share-gpus --out run" + flags, launcher);
    INFO(result.err);
    REQUIRE(result.status == 0);
    return box_.metrics("run");
  }

  /// Requires that every tensor has moved.
  Tensor update() const {
    std::vector<Tensor> changes;
    for (const auto& [name, weights] : box_.weights("run")) {
      INFO(name);
      REQUIRE_FALSE(equal(weights, start_.at(name)));
      changes.push_back((weights.to(DType::f64) - start_.at(name)).flatten());
    }
    return cat(changes);
  }

  const Sandbox& box_;
  std::string command_;
  StateDict start_;
  std::vector<json> metrics_;
  Tensor update_;
};

}  // namespace tessera::test
