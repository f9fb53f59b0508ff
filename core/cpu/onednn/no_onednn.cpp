#include "core/cpu/onednn/onednn.h"

// Built in place of onednn/ where the library is absent.
namespace tessera::detail::cpu::onednn {

Bf16Instructions bf16_instructions() { return Bf16Instructions::none; }

std::string describe() { return "not built in; matrix products and convolutions use Eigen, which is slower"; }

bool try_run(const Products<float>& /*products*/) { return false; }
bool try_run(ConvPass /*pass*/, const Convolution& /*conv*/) { return false; }

bool suits_bf16(const op::Matmul& /*args*/) { return false; }
bool try_bf16(const op::Matmul& /*args*/) { return false; }
bool try_bf16(const op::Attention& /*args*/) { return false; }
bool try_bf16(const op::AttentionGrad& /*args*/) { return false; }

}  // namespace tessera::detail::cpu::onednn
