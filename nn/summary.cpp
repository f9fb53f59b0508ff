#include <cxxabi.h>

#include <cstdlib>
#include <ostream>
#include <typeinfo>

#include "core/errors/fail.h"
#include "nn/module_state.h"

namespace tessera {

using namespace detail;

std::string detail::class_name(const nn::ModuleBase& module) {
  const char* mangled = typeid(module).name();
  const std::unique_ptr<char, void (*)(void*)> readable(abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr),
                                                        std::free);
  std::string name = readable != nullptr ? readable.get() : mangled;
  name = name.substr(0, name.find('<'));
  return name.substr(name.rfind(':') + 1);
}

namespace {

std::string with_commas(int64_t count) {
  std::string digits = std::to_string(count);
  for (size_t place = digits.size(); place > 3;) digits.insert(place -= 3, ",");
  return digits;
}

std::string describe(const nn::ModuleBase& module, const std::string& indent) {
  int64_t total = 0;
  int64_t frozen = 0;
  for (const Tensor& weights : module.parameters()) {
    total += weights.numel();
    if (!weights.requires_grad()) frozen += weights.numel();
  }
  std::string out = class_name(module);
  if (const std::string settings = ModuleAccess::extra_repr(module); !settings.empty()) out += "(" + settings + ")";
  if (total > 0)
    out += text(" [{} parameters{}]", with_commas(total), frozen > 0 ? ", " + with_commas(frozen) + " frozen" : "");
  for (const auto& [name, child] : ModuleAccess::state(module).children) {
    out += text("\n{}  {}: {}", indent, name, describe(*child, indent + "  "));
  }
  return out;
}

}  // namespace

std::string nn::to_string(const ModuleBase& module) { return describe(module, ""); }
std::ostream& nn::operator<<(std::ostream& out, const ModuleBase& module) { return out << to_string(module); }

}  // namespace tessera
