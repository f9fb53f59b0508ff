#pragma once

#include <concepts>
#include <functional>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "../autograd/serialize.h"
#include "../autograd/tensor.h"

namespace tessera {

namespace detail {

struct ModuleState;
struct ModuleAccess;

/// Whether a call passes M's options. Such calls go to overloads that also accept them in braces.
template <class M, class... Args>
concept PassesOptions = sizeof...(Args) <= 4 && (std::same_as<std::remove_cvref_t<Args>, typename M::Options> || ...);

}  // namespace detail

namespace nn {

class ModuleBase;

using NamedTensors = std::vector<std::pair<std::string, Tensor>>;
using NamedModules = std::vector<std::pair<std::string, ModuleBase*>>;

struct CastOptions {
  /// For f16 and bf16: parameters keep f32 masters, which optimizers update and `state_dict` returns, and norm layers
  /// and buffers stay f32.
  bool master_weights = false;
};

struct StateDictOptions {
  std::optional<DType> dtype{};  ///< Casts floating tensors.
};

struct LoadResult {
  std::vector<std::string> missing_keys;
  std::vector<std::string> unexpected_keys;
};

// Hooks see the tensors among a module's arguments and results, in order, and may replace them.
using ForwardPreHook = std::function<void(ModuleBase&, std::vector<Tensor>& inputs)>;
using ForwardHook = std::function<void(ModuleBase&, const std::vector<Tensor>& inputs, std::vector<Tensor>& outputs)>;
using AroundHook = std::function<std::vector<Tensor>(const std::vector<Tensor>& inputs, const TensorFunction& forward)>;
using BackwardHook = std::function<void(ModuleBase&)>;

/// The state and hooks of a module of any signature. Derive from `Module` or `ModuleOf` to give it a `forward`.
/// Conversions and loading work inside the parameters' handles, so handles stay valid.
class ModuleBase {
 public:
  ModuleBase();
  virtual ~ModuleBase();
  ModuleBase(const ModuleBase&) = delete;
  ModuleBase& operator=(const ModuleBase&) = delete;

  // Lists follow the order of registration, with dotted names. A tied tensor or shared module appears once.
  std::vector<Tensor> parameters(bool recurse = true) const;
  NamedTensors named_parameters(bool recurse = true) const;
  std::vector<Tensor> buffers(bool recurse = true) const;
  NamedTensors named_buffers(bool recurse = true) const;
  NamedModules named_children() const;
  /// This module, named "", and all below it.
  NamedModules named_modules() const;
  ModuleBase& get_submodule(const std::string& path) const;
  Tensor get_parameter(const std::string& path) const;
  /// The dotted name in the outermost module that holds this one.
  std::string path() const;

  void train(bool mode = true);
  void eval() { train(false); }
  bool is_training() const;

  void to(Device device);
  /// Casts floating parameters and buffers.
  void to(DType dtype, const CastOptions& options = {});
  /// False freezes every parameter.
  void requires_grad_(bool requires_grad = true);
  void zero_grad();

  /// Parameters and persistent buffers, tied ones under each name. The tensors share the module's memory.
  StateDict state_dict(const StateDictOptions& options = {}) const;
  /// Copies values in, converting dtype and device; docs/weights.md says what fits. Tensors that do not, and if
  /// `strict` missing or unexpected keys, are listed in one InputError, and then nothing has changed.
  LoadResult load_state_dict(const StateDict& state, bool strict = true);

  HookHandle register_forward_pre_hook(ForwardPreHook hook);
  HookHandle register_forward_hook(ForwardHook hook);
  /// Stands in for `forward`, which it may call. A module takes one at a time.
  HookHandle register_around_hook(AroundHook hook);
  /// For each call that backward reaches: before the first of its operations runs, and after the last.
  HookHandle register_backward_pre_hook(BackwardHook hook);
  HookHandle register_backward_hook(BackwardHook hook);

  /// Keeps no activations from inside this module, and runs `forward` again in backward: see `tessera::recompute`.
  void set_recompute(bool enabled = true);

 protected:
  /// Constructs a child from `args`.
  template <class M, class... Args>
    requires(!detail::PassesOptions<M, Args...>)
  M& add(const std::string& name, Args&&... args) {
    return add(name, std::make_shared<M>(std::forward<Args>(args)...));
  }
  template <class M>
  M& add(const std::string& name, const typename M::Options& options) {
    return add(name, std::make_shared<M>(options));
  }
  template <class M, class A>
  M& add(const std::string& name, A&& a, const typename M::Options& options) {
    return add(name, std::make_shared<M>(std::forward<A>(a), options));
  }
  template <class M, class A, class B>
  M& add(const std::string& name, A&& a, B&& b, const typename M::Options& options) {
    return add(name, std::make_shared<M>(std::forward<A>(a), std::forward<B>(b), options));
  }
  template <class M, class A, class B, class C>
  M& add(const std::string& name, A&& a, B&& b, C&& c, const typename M::Options& options) {
    return add(name, std::make_shared<M>(std::forward<A>(a), std::forward<B>(b), std::forward<C>(c), options));
  }

  /// Adopts a child, which other modules may share.
  template <std::derived_from<ModuleBase> M>
  M& add(const std::string& name, const std::shared_ptr<M>& child) {
    add_child(name, child);
    return *child;
  }

  // These return the module's own slot. Keep it as `Tensor&` to let users tie it by assigning another parameter.

  /// Registers a copy of `value`, or ties `value` if it is a parameter. An undefined one leaves the slot empty.
  Tensor& parameter(const std::string& name, const Tensor& value);
  /// Declares f32 zeros for `nn::init` to replace. No memory is taken until the values are first needed.
  Tensor& parameter(const std::string& name, const Shape& shape);
  /// State that is not trained. It is saved if `persistent`.
  Tensor& buffer(const std::string& name, const Tensor& value, bool persistent = true);

  /// What the printed summary shows in this module's parentheses.
  virtual std::string extra_repr() const { return {}; }
  /// Whether this module's own parameters stay f32 beside 16-bit weights with masters.
  virtual bool needs_full_precision() const { return false; }

 private:
  friend struct detail::ModuleAccess;

  void add_child(const std::string& name, std::shared_ptr<ModuleBase> child);

  std::unique_ptr<detail::ModuleState> state_;
};

/// The tree of modules, with their settings and parameter counts.
std::string to_string(const ModuleBase& module);
std::ostream& operator<<(std::ostream& out, const ModuleBase& module);

}  // namespace nn
}  // namespace tessera
