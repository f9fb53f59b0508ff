#include "distributed/collectives/libraries.h"

#include "core/dispatch/shared_library.h"
#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

template <class Library>
struct Loaded {
  Loaded(const char* file, const char* symbol) {
    if (void* open = load_symbol(file, symbol, why_not)) library = reinterpret_cast<Library* (*)()>(open)();
  }

  Library& get(const char* name) const {
    if (library == nullptr) fail("run: {} is not available: {}; install it and build again", name, why_not);
    return *library;
  }

  std::string describe(const char* cost) const {
    return library != nullptr ? library->version() : text("{}, so {}", why_not, cost);
  }

  std::string why_not;
  Library* library = nullptr;
};

const Loaded<MpiLibrary>& mpi() {
  static const Loaded<MpiLibrary> loaded("libtessera_mpi.so", "tessera_open_mpi");
  return loaded;
}

const Loaded<NcclLibrary>& nccl() {
  static const Loaded<NcclLibrary> loaded("libtessera_nccl.so", "tessera_open_nccl");
  return loaded;
}

}  // namespace

MpiLibrary& mpi_library() { return mpi().get("MPI"); }
NcclLibrary& nccl_library() { return nccl().get("NCCL"); }

std::vector<std::pair<std::string, std::string>> describe_communication() {
  const bool has_gpus = device_count(DeviceType::cuda) > 0;
  return {{"MPI", mpi().describe("CPU ranks can only be threads on one machine, and mpirun cannot start a job")},
          {"NCCL", has_gpus ? nccl().describe("a job can use only one GPU") : "not loaded, as there is no usable GPU"}};
}

}  // namespace tessera::detail
