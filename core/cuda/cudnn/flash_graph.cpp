// The only file that includes cudnn-frontend, which is slow to compile.
#include "core/cuda/cudnn/flash_graph.h"

#include <cudnn_frontend.h>
#include <dlfcn.h>

#include <stdexcept>
#include <unordered_map>
#include <utility>

#include "core/cuda/cudnn/cudnn_call.h"
#include "core/cuda/runtime/libraries.h"
#include "core/cuda/runtime/steps.h"
#include "core/errors/fail.h"

// The frontend is built to look its functions up at run time; otherwise it would have to be linked to the driver.
// This is where it looks for cuDNN's, in the copy that this library is linked to.
void* cudnn_frontend::cudnn_dlhandle = dlopen("libcudnn.so.9", RTLD_LAZY | RTLD_NOLOAD);

namespace tessera::detail::cuda {
namespace {

namespace fe = cudnn_frontend;
using FrontendTensor = std::shared_ptr<fe::graph::Tensor_attributes>;

constexpr int64_t id_of(size_t array) { return static_cast<int64_t>(array) + 1; }
constexpr int64_t dropout_scale_id = id_of(flash_array_count);
constexpr int64_t dropout_inverse_id = dropout_scale_id + 1;

fe::DataType_t frontend_type(DType dtype) {
  if (dtype == DType::i32) return fe::DataType_t::INT32;
  if (dtype == DType::f32) return fe::DataType_t::FLOAT;
  if (dtype == DType::f16) return fe::DataType_t::HALF;
  if (dtype == DType::bf16) return fe::DataType_t::BFLOAT16;
  fail_unsupported("cuDNN's attention", dtype);
}

/// The frontend reports some failures by its result and throws others, as when it cannot load a function.
template <class Call>
Refusal refusal_of(const Call& call) {
  try {
    fe::error_t status = call();
    return status.is_good() ? Refusal() : one_line(status.get_message());
  } catch (const std::runtime_error& error) {
    return one_line(error.what());
  }
}

class FrontendGraph final : public FlashGraph {
 public:
  Refusal find_engines(const CudnnTarget& target, const FlashProblem& problem) {
    return refusal_of([&]() -> fe::error_t {
      if (target.handle == nullptr) {
        const auto properties = std::make_shared<fe::DeviceProperties>();
        fe::error_t status = properties->deserialize({target.properties.begin(), target.properties.end()});
        if (status.is_bad()) return status;
        graph_.set_device_properties(properties).set_sm_version(target.compute_capability);
      }
      describe_pass(problem);
      fe::error_t status = graph_.validate();
      if (status.is_good()) status = graph_.build_operation_graph(target.handle);
      if (status.is_good()) status = graph_.create_execution_plans({fe::HeurMode_t::A});
      if (status.is_bad()) return status;
      if (problem.deterministic) graph_.deselect_numeric_notes({fe::NumericalNote_t::NONDETERMINISTIC});
      return graph_.check_support();
    });
  }

  size_t engines() const override { return static_cast<size_t>(graph_.get_execution_plan_count()); }

  Refusal compile(size_t engine) override {
    return refusal_of([&] {
      fe::error_t status = graph_.build_plan_at_index(static_cast<int64_t>(engine));
      if (status.is_bad()) return status;
      return graph_.get_workspace_size_plan_at_index(static_cast<int64_t>(engine), workspace_bytes_[engine]);
    });
  }

  Refusal run(size_t engine, const Launch& work, const FlashProblem& problem) override {
    std::unordered_map<int64_t, void*> pointers;
    for (size_t i = 0; i < problem.arrays.size(); ++i) {
      if (problem.arrays[i].defined()) pointers.emplace(id_of(i), problem.arrays[i].data());
    }
    // Numbers that are passed by value are read during the call.
    alignas(vector_bytes) auto scale = static_cast<float>(problem.rule.dropout_scale);
    alignas(vector_bytes) auto inverse = static_cast<float>(1 / problem.rule.dropout_scale);
    if (problem.arrays[flash_kept].defined()) {
      pointers.emplace(dropout_scale_id, &scale);
      if (problem.is_backward()) pointers.emplace(dropout_inverse_id, &inverse);
    }
    const Array scratch = workspace(work, workspace_bytes_.at(engine));
    cudnnHandle_t handle = cudnn_handle(work);
    return refusal_of(
        [&] { return graph_.execute_plan_at_index(handle, pointers, scratch.data(), static_cast<int64_t>(engine)); });
  }

 private:
  void describe_pass(const FlashProblem& problem) {
    const auto& arrays = problem.arrays;
    graph_.set_io_data_type(frontend_type(arrays[flash_q].dtype()))
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);

    const auto describe = [&](fe::graph::Tensor_attributes& tensor, FlashArray which) {
      const Array& array = arrays[which];
      tensor.set_uid(id_of(which))
          .set_data_type(frontend_type(array.dtype()))
          .set_dim({array.shape().begin(), array.shape().end()})
          .set_stride({array.strides().begin(), array.strides().end()});
    };
    const auto input = [&](FlashArray which) {
      fe::graph::Tensor_attributes tensor;
      describe(tensor, which);
      return graph_.tensor(tensor);
    };
    const auto output = [&](const FrontendTensor& tensor, FlashArray which) {
      describe(tensor->set_output(true), which);
    };
    const auto set_scores = [&](auto& options) {
      options.set_name("attention").set_attn_scale(static_cast<float>(problem.rule.scale));
      if (problem.rule.causal) {
        options.set_diagonal_alignment(fe::DiagonalAlignment_t::TOP_LEFT).set_diagonal_band_right_bound(0);
      }
      if (arrays[flash_mask].defined()) options.set_bias(input(flash_mask));
      if (arrays[flash_key_lengths].defined()) {
        options.set_padding_mask(true)
            .set_seq_len_q(input(flash_query_lengths))
            .set_seq_len_kv(input(flash_key_lengths));
      }
    };

    const FrontendTensor q = input(flash_q);
    const FrontendTensor k = input(flash_k);
    const FrontendTensor v = input(flash_v);
    // cuDNN's own generator would make the draws depend on the layout of the job, so it is given Tessera's.
    const bool drops = arrays[flash_kept].defined();
    if (problem.is_backward()) {
      fe::graph::SDPA_backward_attributes options;
      set_scores(options.set_deterministic_algorithm(problem.deterministic));
      if (drops) options.set_dropout(input(flash_kept), number(dropout_scale_id), number(dropout_inverse_id));
      const auto [dq, dk, dv] =
          graph_.sdpa_backward(q, k, v, input(flash_out), input(flash_dout), input(flash_logsumexp), options);
      output(dq, flash_dq);
      output(dk, flash_dk);
      output(dv, flash_dv);
    } else {
      fe::graph::SDPA_attributes options;
      set_scores(options.set_generate_stats(true));
      if (drops) options.set_dropout(input(flash_kept), number(dropout_scale_id));
      const auto [out, logsumexp] = graph_.sdpa(q, k, v, options);
      output(out, flash_out);
      output(logsumexp, flash_logsumexp);
    }
  }

  /// A float that is read from the host at each call.
  FrontendTensor number(int64_t id) {
    return graph_.tensor(fe::graph::Tensor_attributes()
                             .set_uid(id)
                             .set_data_type(fe::DataType_t::FLOAT)
                             .set_dim({1, 1, 1, 1})
                             .set_stride({1, 1, 1, 1})
                             .set_is_pass_by_value(true));
  }

  fe::graph::Graph graph_;
  std::unordered_map<size_t, int64_t> workspace_bytes_;  ///< Of the engines that are compiled.
};

}  // namespace

std::string describe_cudnn_frontend() {
  return text("{}.{}.{}", CUDNN_FRONTEND_MAJOR_VERSION, CUDNN_FRONTEND_MINOR_VERSION, CUDNN_FRONTEND_PATCH_VERSION);
}

std::unique_ptr<FlashGraph> build_flash_graph(const CudnnTarget& target, const FlashProblem& problem,
                                              std::string& why_not) {
  auto graph = std::make_unique<FrontendGraph>();
  const Refusal refusal = graph->find_engines(target, problem);
  if (!refusal) return graph;
  why_not = "cuDNN has no engine: " + *refusal;
  return nullptr;
}

std::unique_ptr<FlashGraph> build_flash_graph(const Launch& work, const FlashProblem& problem, std::string& why_not) {
  return build_flash_graph(CudnnTarget{.handle = cudnn_handle(work)}, problem, why_not);
}

}  // namespace tessera::detail::cuda
