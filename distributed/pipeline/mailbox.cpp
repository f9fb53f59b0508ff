#include "distributed/pipeline/mailbox.h"

#include <algorithm>

#include "autograd/ops/creation.h"
#include "core/errors/fail.h"
#include "core/graph/recording.h"

namespace tessera::detail {

Mailbox::Mailbox(const dist::ProcessGroup& stages, const Schedule& schedule, FormatBook& formats,
                 std::vector<std::string> signatures)
    : stages_(stages), schedule_(schedule), formats_(formats), signatures_(std::move(signatures)) {}

void Mailbox::Transfer::wait() {
  for (dist::Work& work : works) work.wait();
}

FormatBook::Key Mailbox::key_of(const Action& receiver) const {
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

void Mailbox::send(const Action& receiver, const std::vector<Tensor>& tensors) {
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
