#include "data/numpy.h"

#include "autograd/engine/tensor_impl.h"
#include "autograd/parameter/shard.h"
#include "core/array/array_ops.h"
#include "core/errors/fail.h"
#include "core/io/atomic_file.h"
#include "data/codecs/npy.h"
#include "data/codecs/npz.h"

namespace tessera::data {

using namespace detail;

namespace {

/// Row-major on the CPU, in a dtype that NumPy has.
Array for_numpy(const Tensor& tensor, const std::string& op) {
  const Array& values = expose_values(tensor, op);
  if (values.device().is_meta()) fail("{}: the tensor is on the meta device, which holds no values", op);
  return contiguous(to_device(values, Device::cpu()), values.dtype() == DType::bf16 ? DType::f32 : values.dtype());
}

}  // namespace

Tensor load_npy(const std::filesystem::path& path, Device device) {
  return wrap(to_device(contiguous(read_npy(open_file(path))), device));
}

void save_npy(const Tensor& tensor, const std::filesystem::path& path) {
  const Array values = for_numpy(tensor, "save_npy");
  AtomicFile out(path);
  out.write(npy_header(values.shape(), values.dtype()));
  out.write({values.data<char>(), values.nbytes()});
  out.commit();
}

StateDict load_npz(const std::filesystem::path& path, const LoadNpzOptions& options) {
  StateDict tensors;
  read_npz(path, options.names, options.max_bytes, [&](const std::string& name, const Array& values) {
    tensors[name] = wrap(to_device(contiguous(values), options.device));
  });
  return tensors;
}

void save_npz(const StateDict& tensors, const std::filesystem::path& path, const SaveNpzOptions& options) {
  NpzWriter out(path, options.compressed);
  for (const auto& [name, tensor] : tensors) out.add(name, for_numpy(tensor, text("save_npz: '{}'", name)));
  out.commit();
}

}  // namespace tessera::data
