// An event file is a sequence of TFRecords, each an Event protocol buffer. The few fields in use are encoded here,
// which spares users a dependency on protobuf.

#include "tools/trainer/tensorboard.h"

#include <chrono>

#include "core/errors/fail.h"
#include "tools/trainer/standard_streams.h"

namespace tessera::train {
namespace {

enum EventField : uint8_t {
  event_time = 1,
  event_step = 2,
  event_file_version = 3,
  event_summary = 5,
  event_session_log = 7
};
enum WireType : uint8_t { varying = 0, eight_bytes = 1, counted = 2, four_bytes = 5 };
constexpr int summary_value = 1;
constexpr int value_tag = 1;
constexpr int value_number = 2;
constexpr int session_status = 1;
constexpr int status_start = 1;

std::string bytes_of(auto value) { return {reinterpret_cast<const char*>(&value), sizeof value}; }

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7U) bytes += static_cast<char>(value | 0x80U);
  return bytes + static_cast<char>(value);
}

std::string field(int number, WireType type, const std::string& bytes) {
  return varint(number * 8 + type) + (type == counted ? varint(bytes.size()) : "") + bytes;
}

/// CRC-32C, rotated and offset as TFRecord asks.
std::string checksum(const std::string& bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1U) ^ ((crc & 1U) * 0x82F63B78U);
  }
  crc = ~crc;
  return bytes_of(((crc >> 15U) | (crc << 17U)) + 0xA282EAD8U);
}

double seconds_since_1970() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

// TensorBoard reads a folder's files in order of name.
TensorBoard::TensorBoard(const std::filesystem::path& folder)
    : path_(folder / detail::text("events.out.tfevents.{:.6f}", seconds_since_1970())) {
  detail::reserve_standard_streams();
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  file_.open(path_, std::ios::binary);
  if (!file_)
    detail::fail<InputError>("TensorBoard: cannot create {}: {}", path_, std::generic_category().message(errno));
  write_event(0, field(event_file_version, counted, "brain.Event:2"));
}

void TensorBoard::write_event(int64_t step, const std::string& content) {
  const std::string event = field(event_time, eight_bytes, bytes_of(seconds_since_1970())) +
                            field(event_step, varying, varint(step)) + content;
  const std::string length = bytes_of(uint64_t{event.size()});
  file_ << length << checksum(length) << event << checksum(event);
}

void TensorBoard::add_scalar(const std::string& tag, double value, int64_t step) {
  const std::string scalar =
      field(value_tag, counted, tag) + field(value_number, four_bytes, bytes_of(static_cast<float>(value)));
  write_event(step, field(event_summary, counted, field(summary_value, counted, scalar)));
}

void TensorBoard::flush() {
  if (!file_.flush())
    detail::fail("TensorBoard: cannot write to {}: {}", path_, std::generic_category().message(errno));
}

void TensorBoard::on_begin(const RunPlan& plan) {
  write_event(plan.first_step + 1,
              field(event_session_log, counted, field(session_status, varying, varint(status_start))));
}

void TensorBoard::on_step(const StepReport& report) {
  add_scalar("train/loss", report.loss, report.step);
  add_scalar("train/lr", report.lr, report.step);
  add_scalar("train/samples_per_second", static_cast<double>(report.samples) / report.seconds, report.step);
  if (report.grad_norm) add_scalar("train/grad_norm", *report.grad_norm, report.step);
  if (report.loss_scale) add_scalar("train/loss_scale", *report.loss_scale, report.step);
  flush();
}

void TensorBoard::on_evaluation(const Evaluation& evaluation) {
  add_scalar("test/loss", evaluation.loss, evaluation.step);
  for (const auto& [name, value] : evaluation.metrics) add_scalar("test/" + name, value, evaluation.step);
  flush();
}

}  // namespace tessera::train
