#include "core/cpu/onednn/primitive.h"

#include <array>
#include <cstddef>
#include <map>
#include <string_view>

#include "core/array/array.h"
#include "core/cpu/onednn/onednn.h"
#include "core/dispatch/context.h"
#include "core/errors/fail.h"
#include "core/settings.h"

namespace tessera::detail::cpu::onednn {
namespace {

/// A program whose shapes never repeat must not grow without bound.
constexpr size_t max_cached_primitives = 512;

constexpr size_t most_kept_bytes_per_thread = size_t{1} << 20;

/// Valid until this thread's next call.
void* kept_scratch(size_t bytes) {
  struct alignas(512) Block {
    std::array<std::byte, 512> bytes;
  };
  thread_local std::vector<Block> blocks;
  if (blocks.size() * sizeof(Block) < bytes) blocks = std::vector<Block>(bytes / sizeof(Block) + 1);
  return blocks.data();
}

Array attach_scratch(const dnnl::memory& memory, size_t bytes) {
  Array scratch = Array::empty({static_cast<int64_t>(bytes)}, DType::u8, Device::cpu());
  memory.set_data_handle(scratch.data());
  return scratch;
}

/// A primitive with its memory objects, which are pointed at new data for each run.
class BoundPrimitive {
 public:
  explicit BoundPrimitive(const Recipe& recipe) : primitive_(recipe.descriptor), stream_(engine()) {
    for (const Argument& argument : recipe.arguments) {
      Binding binding{.given = {argument.layout, engine(), nullptr}, .is_output = argument.is_output};
      const Layout wanted = recipe.descriptor.query_md(dnnl::query::exec_arg_md, argument.role);
      binding.used = binding.given;
      if (wanted != argument.layout) {
        binding.used = {wanted, engine(), nullptr};
        binding.used_bytes = wanted.get_size();
        binding.reorder = argument.is_output ? dnnl::reorder(binding.used, binding.given)
                                             : dnnl::reorder(binding.given, binding.used);
      }
      arguments_[argument.role] = binding.used;
      bindings_.push_back(std::move(binding));
    }
    scratch_bytes_ = recipe.descriptor.scratchpad_desc().get_size();
    if (scratch_bytes_ != 0) arguments_[DNNL_ARG_SCRATCHPAD] = {recipe.descriptor.scratchpad_desc(), engine(), nullptr};
    keeps_scratch_ = recipe.keeps_scratch && scratch_bytes_ <= most_kept_bytes_per_thread * get_num_threads();
  }

  void run(std::initializer_list<const void*> data) {
    std::vector<Array> scratch;
    if (scratch_bytes_ != 0 && keeps_scratch_) {
      arguments_[DNNL_ARG_SCRATCHPAD].set_data_handle(kept_scratch(scratch_bytes_));
    } else if (scratch_bytes_ != 0) {
      scratch.push_back(attach_scratch(arguments_[DNNL_ARG_SCRATCHPAD], scratch_bytes_));
    }
    const auto* pointer = data.begin();
    for (Binding& binding : bindings_) {
      binding.given.set_data_handle(const_cast<void*>(*pointer++));
      if (!binding.reorder) continue;
      scratch.push_back(attach_scratch(binding.used, binding.used_bytes));
      if (!binding.is_output) binding.reorder.execute(stream_, binding.given, binding.used);
    }
    primitive_.execute(stream_, arguments_);
    for (Binding& binding : bindings_) {
      if (binding.reorder && binding.is_output) binding.reorder.execute(stream_, binding.used, binding.given);
    }
    stream_.wait();
  }

 private:
  struct Binding {
    dnnl::memory given;
    dnnl::memory used;
    size_t used_bytes = 0;
    dnnl::reorder reorder;
    bool is_output = false;
  };

  dnnl::primitive primitive_;
  dnnl::stream stream_;
  std::vector<Binding> bindings_;
  std::unordered_map<int, dnnl::memory> arguments_;
  size_t scratch_bytes_ = 0;
  bool keeps_scratch_ = false;
};

std::unique_ptr<BoundPrimitive> bind(const Recipe& recipe) {
  return is_optimised(recipe.descriptor) ? std::make_unique<BoundPrimitive>(recipe) : nullptr;
}

/// oneDNN's name for an instruction set has the bits of each set that it extends.
bool has(dnnl::cpu_isa wanted) {
  const auto bits = static_cast<unsigned>(wanted);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & bits) == bits;
}

Bf16Instructions find_bf16_instructions() {
  if (has(dnnl::cpu_isa::avx512_core_amx)) return Bf16Instructions::amx;
  return has(dnnl::cpu_isa::avx512_core_bf16) ? Bf16Instructions::avx512 : Bf16Instructions::none;
}

}  // namespace

Bf16Instructions bf16_instructions() {
  static const Bf16Instructions found = find_bf16_instructions();
  return context().use_onednn ? found : Bf16Instructions::none;
}

// This has no effect if the program has itself used oneDNN already.
void limit_to_avx2() { dnnl::set_max_cpu_isa(dnnl::cpu_isa::avx2); }

std::string describe() {
  const dnnl::version_t& version = *dnnl::version();
  return text("{}.{}.{}", version.major, version.minor, version.patch);
}

const dnnl::engine& engine() {
  static const auto* const shared = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *shared;
}

dnnl::primitive_attr base_attributes() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

dnnl::primitive_attr product_attributes(bool accumulate) {
  dnnl::primitive_attr attributes = base_attributes();
  if (accumulate) {
    dnnl::post_ops add_previous;
    add_previous.append_sum(1);
    attributes.set_post_ops(add_previous);
  }
  return attributes;
}

bool is_optimised(const dnnl::primitive_desc& descriptor) {
  return descriptor && std::string_view(descriptor.impl_info_str()).find("ref") == std::string_view::npos;
}

bool run_cached(std::vector<int64_t> key, const std::function<Recipe()>& describe,
                std::initializer_list<const void*> data) {
  if (!context().use_onednn) return false;
  // Per thread, because memory objects are mutable. oneDNN itself shares the generated code between threads.
  thread_local std::map<std::vector<int64_t>, std::unique_ptr<BoundPrimitive>> cache;
  const int threads = get_num_threads();
  const ThreadCountGuard guard(threads);
  key.push_back(threads);
  try {
    auto found = cache.find(key);
    if (found == cache.end()) {
      if (cache.size() == max_cached_primitives) cache.clear();
      found = cache.emplace(std::move(key), bind(describe())).first;
    }
    if (found->second == nullptr) return false;
    found->second->run(data);
  } catch (const dnnl::error& error) {
    fail("oneDNN: {} (status {})", error.what(), static_cast<int>(error.status));
  }
  return true;
}

}  // namespace tessera::detail::cpu::onednn
