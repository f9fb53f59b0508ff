// The only file that includes cudnn-frontend, which is slow to compile.
#include "core/cuda/flash_graph.h"

#include <cudnn_frontend.h>
#include <dlfcn.h>

#include <stdexcept>
#include <unordered_map>
#include <utility>

#include "core/cuda/cudnn_call.h"
#include "core/cuda/libraries.h"
#include "core/cuda/steps.h"
#include "core/fail.h"

// The frontend is built to look its functions up at run time; otherwise it would have to be linked to the driver.
// This is where it looks for cuDNN's, in the copy that this library is linked to.
void* cudnn_frontend::cudnn_dlhandle = dlopen("libcudnn.so.9", RTLD_LAZY | RTLD_NOLOAD);

namespace tessera::detail::cuda {
namespace {

namespace fe = cudnn_frontend;
using FrontendTensor = std::shared_ptr<fe::graph::Tensor_attributes>;

int64_t id_of(size_t array) { return static_cast<int64_t>(array) + 1; }

fe::DataType_t frontend_type(DType dtype) {
  if (dtype == DType::f32) return fe::DataType_t::FLOAT;
  return dtype == DType::f16 ? fe::DataType_t::HALF : fe::DataType_t::BFLOAT16;
}

template <class Options>
Options options_for(const op::AttentionRule& rule) {
  Options options;
  options.set_name("attention").set_attn_scale(static_cast<float>(rule.scale));
  if (rule.causal) options.set_diagonal_alignment(fe::DiagonalAlignment_t::TOP_LEFT).set_diagonal_band_right_bound(0);
  return options;
}

class FrontendGraph final : public FlashGraph {
 public:
  FrontendGraph(const op::AttentionRule& rule, const std::vector<Array>& arrays, bool deterministic)
      : deterministic_(deterministic) {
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

    const FrontendTensor q = input(flash_q);
    const FrontendTensor k = input(flash_k);
    const FrontendTensor v = input(flash_v);
    if (arrays.size() <= flash_dout) {
      const auto [out, logsumexp] =
          graph_.sdpa(q, k, v, options_for<fe::graph::SDPA_attributes>(rule).set_generate_stats(true));
      output(out, flash_out);
      output(logsumexp, flash_logsumexp);
    } else {
      const auto [dq, dk, dv] = graph_.sdpa_backward(
          q, k, v, input(flash_out), input(flash_dout), input(flash_logsumexp),
          options_for<fe::graph::SDPA_backward_attributes>(rule).set_deterministic_algorithm(deterministic));
      output(dq, flash_dq);
      output(dk, flash_dk);
      output(dv, flash_dv);
    }
  }

  bool try_plan(cudnnHandle_t handle) {
    if (graph_.validate().is_bad() || graph_.build_operation_graph(handle).is_bad() ||
        graph_.create_execution_plans({fe::HeurMode_t::A}).is_bad()) {
      return false;
    }
    if (deterministic_) graph_.deselect_numeric_notes({fe::NumericalNote_t::NONDETERMINISTIC});
    return graph_.check_support().is_good() && graph_.build_plans().is_good() &&
           graph_.get_workspace_size(workspace_bytes_).is_good();
  }

  void run(const Launch& work, const std::vector<Array>& arrays) override {
    std::unordered_map<int64_t, void*> pointers;
    for (size_t i = 0; i < arrays.size(); ++i) pointers.emplace(id_of(i), arrays[i].data());
    const Array scratch = workspace(work, workspace_bytes_);
    auto status = graph_.execute(cudnn_handle(work), pointers, scratch.data());
    if (status.is_bad()) fail("{}: cuDNN reports {}", name_of(work.op), status.get_message());
  }

 private:
  fe::graph::Graph graph_;
  bool deterministic_;
  int64_t workspace_bytes_ = 0;
};

}  // namespace

std::string describe_cudnn_frontend() {
  return text("{}.{}.{}", CUDNN_FRONTEND_MAJOR_VERSION, CUDNN_FRONTEND_MINOR_VERSION, CUDNN_FRONTEND_PATCH_VERSION);
}

std::unique_ptr<FlashGraph> build_flash_graph(const Launch& work, const op::AttentionRule& rule,
                                              const std::vector<Array>& arrays, bool deterministic) {
  cudnnHandle_t handle = cudnn_handle(work);
  try {
    auto graph = std::make_unique<FrontendGraph>(rule, arrays, deterministic);
    if (graph->try_plan(handle)) return graph;
    return nullptr;
  } catch (const std::runtime_error&) {
    // The frontend throws some of its refusals, and also when it cannot load a function.
    return nullptr;
  }
}

}  // namespace tessera::detail::cuda
