#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/io/safetensors.h"

// Writing a model as a plain safetensors file, one tensor at a time.
namespace tessera::detail {

void require_floating(std::string_view op, std::optional<DType> dtype);

/// `cast_to` applies only to a floating tensor.
SafetensorsEntry entry_for(const std::string& name, const Shape& shape, DType dtype, std::optional<DType> cast_to);

/// Appends `whole` in the entry's dtype. Throws Error, naming the tensor, if that would make a finite value infinite.
void write_values(AtomicFile& out, std::string_view op, const SafetensorsEntry& entry, const Array& whole);

}  // namespace tessera::detail
