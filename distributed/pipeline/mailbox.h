#pragma once

#include <functional>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "autograd/engine/tensor_impl.h"
#include "distributed/pipeline/schedule.h"
#include "distributed/process_group.h"

namespace tessera::detail {

/// What the receiver must know of a tensor before it arrives.
struct TensorFormat {
  bool defined = false;
  bool requires_grad = false;
  bool on_host = false;
  DType dtype = DType::f32;
  Shape shape{};
  Shape strides{};  ///< Dense, so that channels-last activations cross a cut without a copy.
  ActivationSharding sharding{};
};

/// What the receiver must know of all the tensors that cross a cut in one direction.
struct MessageFormat {
  std::vector<TensorFormat> tensors;
  /// The per-sample draws that each module has made so far, from which the next chunk numbers its own.
  std::map<std::string, uint64_t> draws;
};

struct Message {
  MessageFormat format;
  std::vector<Array> arrays;
};

MessageFormat format_of(const std::vector<Tensor>& tensors);
std::string to_string(const MessageFormat& format);

/// The formats that a stage has agreed on with its neighbours. A format travels ahead of the first message for each
/// kind of input, which makes the receiving host wait; later messages need nothing but their data.
struct FormatCache {
  /// The receiving action's pass and chunk, and the micro-batch's signature.
  using Key = std::tuple<Pass, int, std::string>;

  std::map<Key, MessageFormat> agreed;
  bool always_exchanges = false;
  /// Stands in for the neighbours in a simulated world: what would an action receive?
  std::function<MessageFormat(const Action&)> predict;
};

/// A stage's messages during one run of a schedule.
///
/// On a GPU a send or a receive is a kernel that runs until its partner arrives, and any action may wait for the whole
/// device: to load a kernel, or to free memory. So every stage starts its messages in the schedule's one order, and
/// when an action begins it has started exactly those of earlier rounds. None of them depends on this action or a later
/// one, and by induction over the rounds all finish, even if every action waits for them. An action that takes and
/// sends nothing has a round like any other. Collectives inside an action do not matter here, because they stay among
/// the ranks of one stage, which all run one list.
///
/// A message between two chunks of the same stage is handed over as it is, and has no place in that order.
class Mailbox {
 public:
  /// Micro-batches with equal `signatures` give messages of equal formats.
  Mailbox(const dist::ProcessGroup& stages, const Schedule& schedule, FormatCache& formats,
          std::vector<std::string> signatures);

  /// Starts to send what `receiver` takes.
  void send(const Action& receiver, const std::vector<Tensor>& tensors);
  /// Comes before each action, and returns the message that it takes, if it takes one.
  std::optional<Message> receive(const Action& action);
  /// Waits for the remaining sends.
  void finish() {
    release_sends([](const Action&) { return true; });
  }

 private:
  struct Transfer {
    Action receiver;
    Message message{};
    std::vector<dist::Work> works{};

    void wait();
  };

  FormatCache::Key key_of(const Action& receiver) const;
  const MessageFormat* known_format(const Action& receiver);
  const MessageFormat& send_format(Transfer& transfer, MessageFormat format);
  const MessageFormat& receive_format(const Action& receiver, int peer);
  void hand_over(const Action& receiver, const std::vector<Tensor>& tensors);
  void post_receives_before(std::pair<int, int> order);
  void release_sends(const std::function<bool(const Action& receiver)>& has_arrived);

  const dist::ProcessGroup& stages_;
  const Schedule& schedule_;
  FormatCache& formats_;
  std::vector<std::string> signatures_;
  size_t posted_ = 0;  ///< How many receives, of the schedule's `senders_to`.
  std::list<Transfer> incoming_;
  std::list<Transfer> outgoing_;
};

}  // namespace tessera::detail
