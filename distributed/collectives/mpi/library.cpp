#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "core/errors/fail.h"
#include "distributed/collectives/libraries.h"
#include "distributed/collectives/mpi/engine.h"

namespace tessera::detail::mpi {
namespace {

/// Jobs that are running, or that lost a process. Finalising would wait for every process, whereas an exit without it
/// makes the launcher end them all.
std::atomic<int> unfinished_jobs = 0;

void finalize() {
  int is_finalized = 0;
  MPI_Finalized(&is_finalized);
  if (is_finalized == 0 && unfinished_jobs == 0) MPI_Finalize();
}

/// A program that has initialised MPI itself also finalises it.
void initialize() {
  int is_initialized = 0;
  MPI_Initialized(&is_initialized);
  int level = MPI_THREAD_SINGLE;
  if (is_initialized != 0) {
    MPI_Query_thread(&level);
  } else {
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level), "MPI_Init_thread");
    static_cast<void>(std::atexit(finalize));
  }
  if (level < MPI_THREAD_SERIALIZED) {
    fail("run: MPI was initialised for one thread; call MPI_Init_thread with MPI_THREAD_MULTIPLE, or not at all");
  }
}

class Library final : public MpiLibrary {
 public:
  std::string version() const override {
    std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> description{};
    int length = 0;
    MPI_Get_library_version(description.data(), &length);
    return {description.data(), std::strcspn(description.data(), ",\n")};
  }

  std::shared_ptr<Link> join(const Launcher& launcher, double timeout_seconds) override {
    initialize();
    int rank = 0;
    int size = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (size != launcher.size) {
      fail<InputError>("run: {} started {} processes, but {} sees {}; use that MPI's own mpirun, or srun --mpi=pmix",
                       name_of(launcher.kind), launcher.size, version(), size);
    }
    if (unfinished_jobs++ != 0) {
      --unfinished_jobs;
      fail<dist::CommunicationError>("run: an earlier job of these processes is still running, or has lost one");
    }

    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Comm_idup(MPI_COMM_WORLD, &newest_, &request), "MPI_Comm_idup");
    for (const Stopwatch waited;; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
      int all_have_joined = 0;
      check(MPI_Test(&request, &all_have_joined, MPI_STATUS_IGNORE), "MPI_Comm_idup");
      if (all_have_joined != 0) break;
      if (waited.seconds() > timeout_seconds) {
        fail<dist::CommunicationError>("run: rank {} waited {} s for all {} processes to call dist::run", rank,
                                       timeout_seconds, size);
      }
    }
    MPI_Comm_set_errhandler(newest_, MPI_ERRORS_RETURN);
    return std::make_shared<Engine>(newest_, rank, size, [](bool is_intact) { unfinished_jobs -= is_intact ? 1 : 0; });
  }

  std::shared_ptr<Communicator> open_world(const std::shared_ptr<Link>& link, Membership members) override {
    return open_group(std::static_pointer_cast<Engine>(link), std::move(members));
  }

 private:
  MPI_Comm newest_ = MPI_COMM_NULL;
};

}  // namespace
}  // namespace tessera::detail::mpi

tessera::detail::MpiLibrary* tessera_open_mpi() {
  static auto* const library = new tessera::detail::mpi::Library;
  return library;
}
