#include "distributed/pipeline/mailbox.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "autograd/ops/creation.h"
#include "core/array/array_ops.h"
#include "core/array/geometry.h"
#include "core/dispatch/context.h"
#include "core/errors/fail.h"
#include "core/graph/recording.h"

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

/// Whether `format` can carry the tensors, whatever their memory order.
bool fits(const MessageFormat& format, const std::vector<Tensor>& tensors) {
  const auto same = [](const TensorFormat& agreed, const Tensor& tensor) {
    const TensorFormat found = format_of_one(tensor);
    return found.defined == agreed.defined && found.requires_grad == agreed.requires_grad &&
           found.on_host == agreed.on_host && found.dtype == agreed.dtype && found.shape == agreed.shape &&
           found.sharding.sequence_length == agreed.sharding.sequence_length;
  };
  return std::equal(format.tensors.begin(), format.tensors.end(), tensors.begin(), tensors.end(), same);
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

/// The result is uninitialised, and on `device` unless the format says the host.
Array allocate(const TensorFormat& format, Device device) {
  if (!format.defined) return {};
  return Array::empty_strided(format.shape, format.strides, format.dtype, format.on_host ? Device::cpu() : device);
}

/// Returns the tensor's data in the format's memory order, where nothing will change it while it is being sent.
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

}  // namespace

MessageFormat format_of(const std::vector<Tensor>& tensors) {
  MessageFormat format{.tensors = std::vector<TensorFormat>(tensors.size()), .draws = context().random.draws_by_module};
  std::transform(tensors.begin(), tensors.end(), format.tensors.begin(), format_of_one);
  return format;
}

std::string to_string(const MessageFormat& format) {
  std::vector<std::string> items;
  items.reserve(format.tensors.size());
  for (const TensorFormat& tensor : format.tensors) {
    const char* history = tensor.requires_grad ? " with history" : "";
    items.push_back(tensor.defined ? text("{} {}{}", tensor.dtype, tensor.shape, history) : "undefined");
  }
  return fmt::format("({})", fmt::join(items, ", "));
}

Mailbox::Mailbox(const dist::ProcessGroup& stages, const Schedule& schedule, FormatCache& formats,
                 std::vector<std::string> signatures)
    : stages_(stages), schedule_(schedule), formats_(formats), signatures_(std::move(signatures)) {}

void Mailbox::Transfer::wait() {
  for (dist::Work& work : works) work.wait();
}

FormatCache::Key Mailbox::key_of(const Action& receiver) const {
  return {receiver.pass, receiver.chunk, signatures_[receiver.micro_batch]};
}

const MessageFormat* Mailbox::known_format(const Action& receiver) {
  const auto found = formats_.agreed.find(key_of(receiver));
  return found == formats_.agreed.end() || formats_.always_exchanges ? nullptr : &found->second;
}

const MessageFormat& Mailbox::send_format(Transfer& transfer, MessageFormat format) {
  const int peer = schedule_.stage_of(transfer.receiver);
  const std::vector<int64_t> words = encode(format);
  transfer.works.push_back(stages_.send(tensor({std::ssize(words)}), peer));
  // The first message to a GPU starts only once the two have connected, and later receives must not overtake it.
  if (stages_.device().is_cuda()) transfer.works.back().wait();
  transfer.works.push_back(stages_.send(from_vector(words), peer));
  return formats_.agreed[key_of(transfer.receiver)] = std::move(format);
}

const MessageFormat& Mailbox::receive_format(const Action& receiver, int peer) {
  MessageFormat& format = formats_.agreed[key_of(receiver)];
  if (formats_.predict) return format = formats_.predict(receiver);
  if (stages_.device().is_meta())
    fail("pipeline: a simulated stage has no neighbour to send it shapes; use dist::estimate_layout");
  const graphs::Pause only_while_setting_up(
      "the pipeline's stages exchange shapes in each call; turn dynamic_shapes off");
  const Tensor count = empty({1}, {.dtype = DType::i64});
  stages_.recv(count, peer).wait();
  const Tensor words = empty({count.item<int64_t>()}, {.dtype = DType::i64});
  stages_.recv(words, peer).wait();
  return format = decode_format(words.to_vector<int64_t>());
}

void Mailbox::hand_over(const Action& receiver, const std::vector<Tensor>& tensors) {
  Message& message = incoming_.emplace_back(Transfer{receiver, {.format = format_of(tensors)}}).message;
  for (size_t index = 0; index < tensors.size(); ++index) {
    message.arrays.push_back(tensors[index].defined() ? pack(message.format.tensors[index], tensors[index]) : Array());
  }
}

void Mailbox::send(const Action& receiver, const std::vector<Tensor>& tensors) {
  if (schedule_.stage_of(receiver) == stages_.rank()) return hand_over(receiver, tensors);
  post_receives_before(schedule_.message_order(schedule_.producer(receiver).value()));
  const MessageFormat* known = known_format(receiver);
  if (known != nullptr && !fits(*known, tensors)) {
    fail(
        "pipeline: {} would receive {}, but received {} for an input of the same shape; if that is meant, set "
        "PipelineOptions::dynamic_shapes",
        receiver, format_of(tensors), *known);
  }
  Transfer& transfer = outgoing_.emplace_back(Transfer{receiver});
  const MessageFormat& format = known != nullptr ? *known : send_format(transfer, format_of(tensors));
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (!tensors[index].defined() || tensors[index].numel() == 0) continue;
    const Tensor data = flat_view(pack(format.tensors[index], tensors[index]));
    transfer.works.push_back(stages_.send(data, schedule_.stage_of(receiver)));
  }
}

void Mailbox::post_receives_before(std::pair<int, int> order) {
  const std::vector<Action>& senders = schedule_.senders_to(stages_.rank());
  for (; posted_ < senders.size() && schedule_.message_order(senders[posted_]) < order; ++posted_) {
    const int peer = schedule_.stage_of(senders[posted_]);
    Transfer& transfer = incoming_.emplace_back(Transfer{schedule_.consumer(senders[posted_]).value()});
    const MessageFormat* known = known_format(transfer.receiver);
    transfer.message.format = known != nullptr ? *known : receive_format(transfer.receiver, peer);
    for (const TensorFormat& format : transfer.message.format.tensors) {
      const Array& array = transfer.message.arrays.emplace_back(allocate(format, stages_.device()));
      if (array.defined() && array.numel() > 0) transfer.works.push_back(stages_.recv(flat_view(array), peer));
    }
  }
}

std::optional<Message> Mailbox::receive(const Action& action) {
  post_receives_before({schedule_.round(action), 0});
  const std::optional<Action> sender = schedule_.producer(action);
  if (!sender) return std::nullopt;
  const auto transfer = std::find_if(incoming_.begin(), incoming_.end(),
                                     [&](const Transfer& posted) { return posted.receiver == action; });
  transfer->wait();
  Message message = std::move(transfer->message);
  incoming_.erase(transfer);

  // The peer has taken whatever its earlier actions needed, so these waits can neither stall nor deadlock.
  release_sends([&](const Action& earlier) {
    return schedule_.stage_of(earlier) == schedule_.stage_of(*sender) &&
           schedule_.position(earlier) <= schedule_.position(*sender);
  });
  return message;
}

void Mailbox::release_sends(const std::function<bool(const Action&)>& has_arrived) {
  outgoing_.remove_if([&](Transfer& transfer) {
    if (!has_arrived(transfer.receiver)) return false;
    transfer.wait();
    return true;
  });
}

}  // namespace tessera::detail
