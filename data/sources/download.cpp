#include "data/sources/download.h"

#include <curl/curl.h>
#include <openssl/evp.h>
#include <openssl/sha.h>

#include <array>
#include <chrono>
#include <exception>
#include <memory>
#include <new>
#include <utility>

#include "core/errors/fail.h"
#include "core/io/file_kind.h"

namespace tessera::detail {
namespace {

using data::UnavailableError;
using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds progress_interval{100};
/// Anything slower counts as a stall.
constexpr long least_bytes_per_second = 1024;

struct Address {
  std::string shown;  ///< Without any user name and password.
  bool is_loopback = false;
};

Address parse_address(const std::string& url) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  if (parsed == nullptr) throw std::bad_alloc();
  if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) {
    fail<UnavailableError>("'{}' is not an https://, http:// or file:// address", url);
  }
  const auto part = [&](CURLUPart which) {
    char* found = nullptr;
    curl_url_get(parsed.get(), which, &found, 0);
    const std::unique_ptr<char, void (*)(void*)> owner(found, curl_free);
    return std::string(found != nullptr ? found : "");
  };
  curl_url_set(parsed.get(), CURLUPART_USER, nullptr, 0);
  curl_url_set(parsed.get(), CURLUPART_PASSWORD, nullptr, 0);
  const std::string host = part(CURLUPART_HOST);
  return {.shown = part(CURLUPART_URL), .is_loopback = host == "localhost" || host == "127.0.0.1" || host == "[::1]"};
}

/// What libcurl's callbacks share. No exception may pass through libcurl.
struct Transfer {
  const RemoteFile& file;
  const data::DownloadProgress& progress;
  std::string body{};
  bool is_too_long = false;
  std::exception_ptr cancelled{};
  Clock::time_point next_report{};

  static size_t on_data(char* bytes, size_t /*unit*/, size_t count, void* state) {
    Transfer& self = *static_cast<Transfer*>(state);
    self.is_too_long = std::cmp_greater(self.body.size() + count, self.file.bytes);
    if (self.is_too_long) return 0;
    self.body.append(bytes, count);
    return count;
  }

  static int on_progress(void* state, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    Transfer& self = *static_cast<Transfer*>(state);
    // Completion is reported once, when the checksum has passed.
    if (!self.progress || Clock::now() < self.next_report || std::ssize(self.body) == self.file.bytes) return 0;
    self.next_report = Clock::now() + progress_interval;
    try {
      self.progress(std::ssize(self.body), self.file.bytes);
    } catch (...) {
      self.cancelled = std::current_exception();
    }
    return self.cancelled ? 1 : 0;
  }
};

/// Returns why the transfer failed, or nothing.
std::string perform(Transfer& transfer, const Address& address) {
  [[maybe_unused]] static const CURLcode initialised = curl_global_init(CURL_GLOBAL_DEFAULT);
  std::array<char, CURL_ERROR_SIZE> reason{};
  const std::unique_ptr<CURL, void (*)(CURL*)> owner(curl_easy_init(), curl_easy_cleanup);
  CURL* curl = owner.get();
  if (curl == nullptr) return "libcurl did not start";

  const long patience = transfer.file.stall_seconds;
  curl_easy_setopt(curl, CURLOPT_URL, transfer.file.url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "https,http,file");
  curl_easy_setopt(curl, CURLOPT_REDIR_PROTOCOLS_STR, "https,http");
  curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "tessera");
  curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, patience);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, patience);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, least_bytes_per_second);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, reason.data());
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, &Transfer::on_data);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, &Transfer::on_progress);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  // A proxy would look for this machine's server on its own machine.
  if (address.is_loopback) curl_easy_setopt(curl, CURLOPT_PROXY, "");

  const CURLcode status = curl_easy_perform(curl);
  if (transfer.cancelled) std::rethrow_exception(transfer.cancelled);
  if (transfer.is_too_long) return text("it sends more than the expected {} bytes", transfer.file.bytes);
  if (status == CURLE_OPERATION_TIMEDOUT) {
    return text("it stalled for {} s, after {} of {} bytes", patience, transfer.body.size(), transfer.file.bytes);
  }
  if (status == CURLE_OK) return {};
  return reason[0] != '\0' ? reason.data() : curl_easy_strerror(status);
}

}  // namespace

std::string download(const RemoteFile& file, const data::DownloadProgress& progress) {
  const Address address = parse_address(file.url);
  Transfer transfer{.file = file, .progress = progress};
  transfer.body.reserve(file.bytes);
  if (const std::string reason = perform(transfer, address); !reason.empty()) {
    fail<UnavailableError>("downloading {} failed: {}", address.shown, reason);
  }
  if (const std::string sum = sha256_of(transfer.body); sum != file.sha256) {
    fail<UnavailableError>("{} gave {} of {} bytes with SHA-256 {}, where the published file has {} bytes and {}",
                           address.shown, file_kind(transfer.body) == FileKind::html ? "an HTML page" : "a file",
                           transfer.body.size(), sum, file.bytes, file.sha256);
  }
  if (progress) progress(file.bytes, file.bytes);
  return std::move(transfer.body);
}

std::string sha256_of(std::string_view bytes) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  if (EVP_Digest(bytes.data(), bytes.size(), digest.data(), nullptr, EVP_sha256(), nullptr) != 1) {
    fail("sha256: OpenSSL could not compute the sum of {} bytes", bytes.size());
  }
  std::string hexadecimal;
  for (const unsigned byte : digest) hexadecimal += text("{:02x}", byte);
  return hexadecimal;
}

}  // namespace tessera::detail
