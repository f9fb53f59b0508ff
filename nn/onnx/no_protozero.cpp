#include "core/errors/fail.h"
#include "nn/onnx/model_file.h"

namespace tessera::detail::onnx {

void write_model(const Graph& /*graph*/, const Metadata& /*metadata*/, const std::filesystem::path& path,
                 bool /*external_data*/) {
  fail("export_onnx: cannot write {}, because Tessera was built without protozero; install it and build again", path);
}

}  // namespace tessera::detail::onnx
