#include "tests/simulated_gpu/cudart/memory.h"

#include <fmt/core.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <map>
#include <mutex>

#include "tests/simulated_gpu/simulator.h"

namespace tessera::test::simulated {
namespace {

constexpr uintptr_t device_tag = 0xd0de;
constexpr unsigned tag_shift = 48;
constexpr size_t page = 4096;
/// More would cost real memory for the trial allocations that ask whether a size fits.
constexpr size_t most_poisoned = size_t{64} << 20U;
constexpr int pinned = -1;
constexpr int anonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

struct Allocation {
  int device;  ///< Or `pinned`.
  size_t bytes;
  std::byte* host;
};

struct Memory {
  std::mutex mutex;
  std::map<uintptr_t, Allocation> live;
  std::map<int, size_t> used_by_device;
  int64_t requests = 0;
};

Memory& memory() {
  static auto& instance = *new Memory;
  return instance;
}

struct Running {
  int device;
  const std::string* name;
};
thread_local std::optional<Running> running;

/// The allocation that holds `address`, or ends just before it, with the offset there.
std::optional<std::pair<Allocation, size_t>> find(uintptr_t address) {
  const std::lock_guard lock(memory().mutex);
  auto entry = memory().live.upper_bound(address);
  if (entry == memory().live.begin()) return std::nullopt;
  --entry;
  if (address - entry->first > entry->second.bytes) return std::nullopt;
  return std::pair(entry->second, address - entry->first);
}

std::string misuse_of(uintptr_t address) {
  if (!running) return fmt::format("the host read or wrote device memory at {:#x}", address);
  const auto found = find(address);
  const std::string what = address >> tag_shift != device_tag ? "host memory"
                           : !found                           ? "memory that has been freed"
                           : found->first.device != running->device
                               ? fmt::format("memory of device {}", found->first.device)
                               : "memory past the end of an allocation";
  return fmt::format("{} on device {} used {}, at {:#x}", *running->name, running->device, what, address);
}

constexpr std::array fault_signals{SIGSEGV, SIGBUS};
std::array<struct sigaction, fault_signals.size()> outer_actions;

// The kernel does not report an address of this kind, but a register still holds it.
void explain_fault(int signal, siginfo_t* /*info*/, void* context) {
  const auto& registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const auto* held =
      std::find_if(registers, registers + REG_RIP, [](uintptr_t value) { return value >> tag_shift == device_tag; });
  if (held != registers + REG_RIP) {
    fmt::print(stderr, "simulated GPU: {}\n", misuse_of(*held));
  } else if (running) {
    fmt::print(stderr, "simulated GPU: {} on device {} used an invalid address\n", *running->name, running->device);
  }
  // The instruction then faults again, for the handler that was there before.
  sigaction(signal, &outer_actions[signal == SIGSEGV ? 0 : 1], nullptr);
}

/// Again and again, as Catch2 and MPI put their own handlers in front.
void watch_for_faults() {
  for (size_t i = 0; i < fault_signals.size(); ++i) {
    struct sigaction action{};
    struct sigaction outer{};
    action.sa_sigaction = explain_fault;
    action.sa_flags = SA_SIGINFO;
    sigaction(fault_signals[i], &action, &outer);
    if (outer.sa_sigaction != explain_fault) outer_actions[i] = outer;
  }
}

size_t mapped_bytes(size_t bytes) { return (bytes + page - 1) / page * page + page; }

/// Followed by a page that faults.
std::byte* map_poisoned(size_t bytes) {
  const size_t size = mapped_bytes(bytes);
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, anonymous, -1, 0);
  if (data == MAP_FAILED) return nullptr;
  mprotect(static_cast<std::byte*>(data) + size - page, page, PROT_NONE);
  if (!settings().only_counts) {
    madvise(data, size, MADV_HUGEPAGE);
    std::memset(data, 0xff, std::min(bytes, most_poisoned));
  }
  return static_cast<std::byte*>(data);
}

}  // namespace

void* allocate_on(int device, size_t bytes) {
  Memory& all = memory();
  const std::lock_guard lock(all.mutex);
  watch_for_faults();
  if (settings().fail_every > 0 && ++all.requests % settings().fail_every == 0) return nullptr;
  if (bytes + all.used_by_device[device] > static_cast<size_t>(settings().memory_mib) << 20U) return nullptr;
  std::byte* host = map_poisoned(bytes);
  if (host == nullptr) return nullptr;
  all.used_by_device[device] += bytes;
  const uintptr_t address = device_tag << tag_shift | reinterpret_cast<uintptr_t>(host);
  all.live[address] = {device, bytes, host};
  return reinterpret_cast<void*>(address);
}

void* allocate_pinned(size_t bytes) {
  std::byte* host = map_poisoned(bytes);
  const std::lock_guard lock(memory().mutex);
  if (host != nullptr) memory().live[reinterpret_cast<uintptr_t>(host)] = {pinned, bytes, host};
  return host;
}

bool release(void* address) {
  const std::lock_guard lock(memory().mutex);
  const auto entry = memory().live.extract(reinterpret_cast<uintptr_t>(address));
  if (entry.empty()) return false;
  const Allocation& allocation = entry.mapped();
  if (allocation.device != pinned) memory().used_by_device[allocation.device] -= allocation.bytes;
  // The pages go back to the system, and their addresses stay taken.
  return mmap(allocation.host, mapped_bytes(allocation.bytes), PROT_NONE, anonymous | MAP_FIXED, -1, 0) != MAP_FAILED;
}

bool is_device_address(const void* address) { return reinterpret_cast<uintptr_t>(address) >> tag_shift == device_tag; }

bool is_pinned(const void* address) {
  return !is_device_address(address) && find(reinterpret_cast<uintptr_t>(address)).has_value();
}

std::byte* resolve_for_copy(const void* address, size_t bytes) {
  const auto found = find(reinterpret_cast<uintptr_t>(address));
  if (!found || found->second + bytes > found->first.bytes) fatal(misuse_of(reinterpret_cast<uintptr_t>(address)));
  return found->first.host + found->second;
}

std::byte* resolve(const void* address, size_t bytes) {
  const auto found = find(reinterpret_cast<uintptr_t>(address));
  if (!running || (found && found->first.device != running->device && found->first.device != pinned)) {
    fatal(misuse_of(reinterpret_cast<uintptr_t>(address)));
  }
  return resolve_for_copy(address, bytes);
}

// Padding may hold the top of a stale address, above a small member. So one that does not resolve is no fault yet, and
// resolving changes only the tag.
void resolve_all(std::span<std::byte> arguments) {
  for (size_t at = 0; at + sizeof(uintptr_t) <= arguments.size(); at += sizeof(uintptr_t)) {
    uintptr_t word = 0;
    std::memcpy(&word, &arguments[at], sizeof(word));
    if (word >> tag_shift != device_tag) continue;
    const auto found = find(word);
    if (!found || found->first.device != running.value().device) continue;
    word = reinterpret_cast<uintptr_t>(found->first.host + found->second);
    std::memcpy(&arguments[at], &word, sizeof(word));
  }
}

RunningOn::RunningOn(int device, const std::string& name) { running = {device, &name}; }
RunningOn::~RunningOn() { running.reset(); }

}  // namespace tessera::test::simulated
