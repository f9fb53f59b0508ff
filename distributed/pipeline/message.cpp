#include "distributed/pipeline/message.h"

#include <algorithm>

#include "core/array/array_ops.h"
#include "core/array/geometry.h"
#include "core/dispatch/context.h"
#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

TensorFormat format_of_one(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  const Array& value = impl_of(tensor).value;
  return {.defined = true,
          .requires_grad = context().grad_enabled && tensor.requires_grad(),
          .on_host = value.device().is_cpu(),
          .dtype = value.dtype(),
          .shape = value.shape(),
          .strides = value.is_dense() ? value.strides() : contiguous_strides(value.shape()),
          .sharding = sharding_of(impl_of(tensor))};
}

template <class Sequence>
void append_sequence(std::vector<int64_t>& words, const Sequence& items) {
  words.push_back(static_cast<int64_t>(items.size()));
  words.insert(words.end(), items.begin(), items.end());
}

class WordReader {
 public:
  explicit WordReader(const std::vector<int64_t>& words) : next_(words.begin()) {}

  int64_t word() { return *next_++; }

  template <class Sequence>
  Sequence sequence() {
    const int64_t count = word();
    next_ += count;
    return Sequence(next_ - count, next_);
  }

 private:
  std::vector<int64_t>::const_iterator next_;
};

}  // namespace

MessageFormat format_of(const std::vector<Tensor>& tensors) {
  MessageFormat format{.tensors = std::vector<TensorFormat>(tensors.size()), .draws = context().random.draws_by_module};
  std::transform(tensors.begin(), tensors.end(), format.tensors.begin(), format_of_one);
  return format;
}

bool fits(const MessageFormat& format, const std::vector<Tensor>& tensors) {
  const auto same = [](const TensorFormat& agreed, const Tensor& tensor) {
    const TensorFormat found = format_of_one(tensor);
    return found.defined == agreed.defined && found.requires_grad == agreed.requires_grad &&
           found.on_host == agreed.on_host && found.dtype == agreed.dtype && found.shape == agreed.shape &&
           found.sharding.sequence_length == agreed.sharding.sequence_length;
  };
  return std::equal(format.tensors.begin(), format.tensors.end(), tensors.begin(), tensors.end(), same);
}

std::string to_string(const MessageFormat& format) {
  std::string list;
  for (const TensorFormat& tensor : format.tensors) {
    list += list.empty() ? "" : ", ";
    list += tensor.defined ? text("{} {}{}", tensor.dtype, tensor.shape, tensor.requires_grad ? " with history" : "")
                           : "undefined";
  }
  return "(" + list + ")";
}

std::vector<int64_t> encode(const MessageFormat& format) {
  std::vector<int64_t> words{std::ssize(format.tensors)};
  for (const TensorFormat& tensor : format.tensors) {
    for (const bool flag : {tensor.defined, tensor.requires_grad, tensor.on_host}) words.push_back(flag ? 1 : 0);
    words.push_back(static_cast<int64_t>(tensor.dtype));
    append_sequence(words, tensor.shape);
    append_sequence(words, tensor.strides);
    words.push_back(tensor.sharding.tensor_rank.value_or(-1));
    words.push_back(tensor.sharding.sequence_length.value_or(-1));
  }
  words.push_back(std::ssize(format.draws));
  for (const auto& [path, count] : format.draws) {
    append_sequence(words, path);
    words.push_back(static_cast<int64_t>(count));
  }
  return words;
}

MessageFormat decode_format(const std::vector<int64_t>& words) {
  WordReader reader(words);
  MessageFormat format;
  format.tensors.resize(reader.word());
  for (TensorFormat& tensor : format.tensors) {
    for (bool* flag : {&tensor.defined, &tensor.requires_grad, &tensor.on_host}) *flag = reader.word() != 0;
    tensor.dtype = static_cast<DType>(reader.word());
    tensor.shape = reader.sequence<Shape>();
    tensor.strides = reader.sequence<Shape>();
    if (const int64_t rank = reader.word(); rank >= 0) tensor.sharding.tensor_rank = static_cast<int>(rank);
    if (const int64_t tokens = reader.word(); tokens >= 0) tensor.sharding.sequence_length = tokens;
  }
  for (int64_t left = reader.word(); left > 0; --left) {
    const auto path = reader.sequence<std::string>();
    format.draws[path] = reader.word();
  }
  return format;
}

Array allocate(const TensorFormat& format, Device device) {
  if (!format.defined) return {};
  return Array::empty_strided(format.shape, format.strides, format.dtype, format.on_host ? Device::cpu() : device);
}

Array pack(const TensorFormat& format, const Tensor& tensor) {
  const TensorImpl& impl = impl_of(tensor);
  const Array& value = array_of(tensor);
  // The next pass may edit a buffer, and release a sharded parameter.
  const bool is_state = is_module_state(impl.base != nullptr ? *impl.base : impl);
  if (!is_state && value.strides() == format.strides) return value;
  Array copy = allocate(format, value.device());
  copy_into(copy, value);
  return copy;
}

Tensor flat_view(const Array& dense) { return wrap(dense.as_strided({dense.numel()}, {1}, dense.offset())); }

}  // namespace tessera::detail
