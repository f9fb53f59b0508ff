#include "distributed/health/notice.h"

#include <nlohmann/json.hpp>

namespace tessera::detail {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Failure, kind, message)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankStatus::Wait, channel, ranks, sequence, call, seconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankStatus, posted, waits, has_returned)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Notice, kind, status, to, subject, bytes)

// CBOR, because letters and messages need not be UTF-8.
std::string encode(const Notice& notice) {
  nlohmann::json object = notice;
  if (notice.failure) object["failure"] = *notice.failure;
  std::string bytes;
  nlohmann::json::to_cbor(object, bytes);
  return bytes;
}

Notice decode_notice(const std::string& bytes) {
  const auto object = nlohmann::json::from_cbor(bytes);
  auto notice = object.get<Notice>();
  if (object.contains("failure")) notice.failure = object["failure"].get<Failure>();
  return notice;
}

}  // namespace tessera::detail
