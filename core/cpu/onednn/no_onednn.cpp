#include "core/cpu/onednn/onednn.h"

// Built in place of onednn/ where the library is absent.
namespace tessera::detail::cpu::onednn {

Bf16Instructions bf16_instructions() { return Bf16Instructions::none; }

void limit_to_avx2() {}

std::string describe() { return "not built in; some convolutions are slower, and bf16 instructions are not used"; }

bool try_run(ConvPass /*pass*/, const Convolution& /*conv*/) { return false; }

bool suits_bf16(const op::Matmul& /*args*/) { return false; }
bool try_bf16(const op::Matmul& /*args*/) { return false; }
bool try_bf16(const op::Attention& /*args*/) { return false; }
bool try_bf16(const op::AttentionGrad& /*args*/) { return false; }

}  // namespace tessera::detail::cpu::onednn
