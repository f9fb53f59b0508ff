#pragma once

#include <algorithm>
#include <cctype>
#include <cstdint>
#include <istream>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

/// GPT-2's byte-pair encoding. It counts every character outside ASCII as a letter, so it may cut text that has other
/// scripts' digits or punctuation differently from the original.
class Tokenizer {
 public:
  /// A token for each byte.
  Tokenizer() {
    // GPT-2 numbers the bytes that print as themselves first, and spells the others from U+0100 up.
    for (const bool printable : {true, false}) {
      int stand_in = 256;
      for (int byte = 0; byte < 256; ++byte) {
        if (((byte > 32 && byte < 127) || (byte > 160 && byte != 173)) != printable) continue;
        of_byte_[static_cast<char>(byte)] =
            add(utf8(printable ? byte : stand_in++), std::string(1, static_cast<char>(byte)));
      }
    }
  }

  /// And one for each line of a merges.txt.
  explicit Tokenizer(std::istream& merges) : Tokenizer() {
    std::string version;
    std::getline(merges, version);
    for (std::string left, right; merges >> left >> right;) {
      const std::pair pair(of_spelling_.at(left), of_spelling_.at(right));
      merges_[pair] = add(left + right, bytes_[pair.first] + bytes_[pair.second]);
    }
  }

  int64_t size() const { return std::ssize(bytes_); }
  std::string decode(int64_t token) const { return token < size() ? bytes_[token] : "\n"; }

  std::vector<int64_t> encode(const std::string& text) const {
    std::vector<int64_t> tokens;
    for (size_t start = 0; start < text.size();) {
      std::vector<int64_t> parts;
      for (const size_t end = word_end(text, start); start < end; ++start) parts.push_back(of_byte_.at(text[start]));
      for (bool merged = true; merged;) merged = merge_earliest(parts);
      tokens.insert(tokens.end(), parts.begin(), parts.end());
    }
    return tokens;
  }

 private:
  enum class Kind : uint8_t { letter, digit, space, other };

  static Kind kind_of(unsigned char byte) {
    if (byte >= 128 || std::isalpha(byte) != 0) return Kind::letter;
    if (std::isdigit(byte) != 0) return Kind::digit;
    return std::isspace(byte) != 0 ? Kind::space : Kind::other;
  }

  /// A word is a contraction, or a run of one kind of character with any one space before it.
  static size_t word_end(std::string_view text, size_t start) {
    for (const std::string_view ending : {"'s", "'t", "'re", "'ve", "'m", "'ll", "'d"}) {
      if (text.substr(start).starts_with(ending)) return start + ending.size();
    }
    size_t end = text[start] == ' ' && start + 1 < text.size() ? start + 1 : start;
    const Kind kind = kind_of(text[end]);
    while (end < text.size() && kind_of(text[end]) == kind) ++end;
    return kind == Kind::space && end < text.size() && end > start + 1 ? end - 1 : end;
  }

  static std::string utf8(int code) {
    if (code < 128) return {static_cast<char>(code)};
    return {static_cast<char>(0xC0 + code / 64), static_cast<char>(0x80 + code % 64)};
  }

  int64_t add(const std::string& spelling, const std::string& bytes) {
    bytes_.push_back(bytes);
    return of_spelling_[spelling] = size() - 1;
  }

  bool merge_earliest(std::vector<int64_t>& parts) const {
    std::pair<int64_t, int64_t> best(size(), 0);
    for (int64_t i = 1; i < std::ssize(parts); ++i) {
      const auto found = merges_.find({parts[i - 1], parts[i]});
      if (found != merges_.end()) best = std::min(best, {found->second, i});
    }
    if (best.second == 0) return false;
    parts[best.second - 1] = best.first;
    parts.erase(parts.begin() + best.second);
    return true;
  }

  std::vector<std::string> bytes_;
  std::map<char, int64_t> of_byte_;
  std::map<std::string, int64_t> of_spelling_;
  std::map<std::pair<int64_t, int64_t>, int64_t> merges_;
};
