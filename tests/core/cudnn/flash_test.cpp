// What the real cuDNN says to attention, as the backend would put it.

#include "core/cuda/cudnn/flash_graph.h"
#include "core/settings.h"
#include "tests/core/cudnn/gpus.h"
#include "tests/core/cudnn/model_launches.h"

namespace tessera::detail::cuda {
namespace {

test::Launches attention_of(const std::function<void()>& body) {
  return test::launches_of<op::Attention, op::AttentionGrad>(body);
}

FlashProblem problem_of(const Launch& work, int64_t version = cudnn_version()) {
  if (const auto* forward = work.op.as<op::Attention>()) return forward_problem(*forward);
  return backward_problem(work.op.get<op::AttentionGrad>(), version);
}

/// Empty if cuDNN has an engine.
std::string why_refused(const test::Gpu& gpu, const FlashProblem& problem) {
  if (const char* obstacle = obstacle_to(problem, cudnn_version())) return obstacle;
  std::string why_not;
  const auto graph = build_flash_graph(gpu.target(), problem, why_not);
  REQUIRE((graph != nullptr && graph->engines() > 0) == why_not.empty());
  return why_not;
}

void check_on_all_gpus(const test::Launches& launches, int64_t version = cudnn_version()) {
  for (const test::Gpu& gpu : test::gpus) {
    for (const auto& [label, work] : launches) {
      INFO(gpu.name << ", " << label);
      const std::string reason = why_refused(gpu, problem_of(work, version));
      INFO(reason);
      CHECK(reason.empty());
    }
  }
}

/// Both passes, for 8 heads of 40 queries.
test::Launches training_on(const Shape& keys, const AttentionOptions& options = {}) {
  const auto leaf = [](const Shape& shape) {
    return empty(shape, {.dtype = DType::bf16, .device = Device::meta()}).requires_grad_();
  };
  test::Launches launches = attention_of([&] {
    scaled_dot_product_attention(leaf({keys[0], 8, 40, keys[3]}), leaf(keys), leaf(keys), options).sum().backward();
  });
  REQUIRE(launches.size() == 2);
  return launches;
}

const Launch& forward_of(const test::Launches& both) { return both.begin()->second; }
const Launch& backward_of(const test::Launches& both) { return both.rbegin()->second; }

Tensor mask_of(const Shape& shape) { return empty(shape, {.dtype = DType::boolean, .device = Device::meta()}); }

TEST_CASE("cuDNN takes every attention of the bundled models, on five architectures") {
  test::prepare_to_plan_without_gpu();
  const DType dtype = GENERATE(DType::bf16, DType::f16);
  set_deterministic(GENERATE(false, true));
  for (const std::string& model : test::bundled_models()) {
    const test::Launches launches = attention_of([&] { test::run_bundled_model(model, dtype); });
    REQUIRE((launches.size() >= 2) == model.starts_with("vit"));
    check_on_all_gpus(launches);
  }
}

TEST_CASE("cuDNN takes masks, dropout and grouped heads, none of them expanded") {
  test::prepare_to_plan_without_gpu();
  const Shape mask = GENERATE(Shape{1, 1, 40, 65}, Shape{2, 1, 1, 65}, Shape{2, 8, 40, 65}, Shape{2, 1, 40, 1});
  const bool with_the_rest = GENERATE(false, true);
  const int64_t groups = with_the_rest ? 2 : 8;
  const test::Launches launches = training_on({2, groups, 65, 64}, {.attn_mask = mask_of(mask),
                                                                    .dropout_p = with_the_rest ? 0.1 : 0,
                                                                    .is_causal = with_the_rest,
                                                                    .enable_gqa = true});
  for (const auto& [label, work] : launches) {
    const FlashProblem problem = problem_of(work);
    CHECK(problem.arrays[flash_mask].shape() == Shape{mask[0], mask[1], mask[2], 65});
    CHECK(problem.arrays[flash_k].size(1) == groups);
    CHECK(problem.arrays[flash_kept].defined() == with_the_rest);
  }
  check_on_all_gpus(launches);
}

TEST_CASE("cuDNN takes a head size of 256 forward, also where it has no backward pass for it") {
  test::prepare_to_plan_without_gpu();
  const test::Launches launches = training_on({2, 8, 40, 256});
  for (const test::Gpu& gpu : test::gpus) CHECK(why_refused(gpu, problem_of(forward_of(launches))).empty());
  CHECK(why_refused(test::h100, problem_of(backward_of(launches))).empty());
  CHECK_THAT(why_refused(test::a100, problem_of(backward_of(launches))),
             Catch::Matchers::StartsWith("cuDNN has no engine"));
}

TEST_CASE("before cuDNN 9.15.1, a backward pass over a partial tile of keys has its lengths on the device") {
  test::prepare_to_plan_without_gpu();
  const auto has_lengths = [](int64_t keys, int64_t version) {
    const FlashProblem problem = problem_of(backward_of(training_on({2, 8, keys, 64})), version);
    return problem.arrays[flash_query_lengths].defined() && problem.arrays[flash_key_lengths].defined();
  };
  CHECK(has_lengths(65, 91400));
  CHECK(has_lengths(197, 91500));
  CHECK_FALSE(has_lengths(197, 91501));
  CHECK_FALSE(has_lengths(256, 91400));
  check_on_all_gpus(attention_of([] { test::run_bundled_model("vit", DType::bf16); }), 91400);
  check_on_all_gpus(
      training_on({2, 2, 65, 64}, {.attn_mask = mask_of({40, 65}), .is_causal = true, .enable_gqa = true}), 91400);
}

TEST_CASE("masks are kept from the cuDNN versions and the lengths that mishandle them") {
  const test::Launches launches = training_on({2, 8, 192, 64}, {.attn_mask = mask_of({40, 192})});
  CHECK(obstacle_to(problem_of(forward_of(launches)), 91900) == nullptr);
  CHECK(obstacle_to(problem_of(forward_of(launches)), 90800) != nullptr);
  CHECK(obstacle_to(problem_of(backward_of(launches)), 91900) != nullptr);
  CHECK(obstacle_to(problem_of(backward_of(training_on({2, 8, 192, 64}))), 91900) == nullptr);
}

}  // namespace
}  // namespace tessera::detail::cuda
