#include "nn/nonlinearity.h"

#include "core/errors/require.h"
#include "nn/init.h"

namespace tessera::nn {

using namespace detail;

PReLU::PReLU(int64_t num_parameters, double init)
    : weight(parameter("weight", Shape{require_positive("PReLU", "num_parameters", num_parameters)})) {
  nn::init::constant_(weight, init);
}

std::string PReLU::extra_repr() const { return text("{}", weight.numel()); }

}  // namespace tessera::nn
