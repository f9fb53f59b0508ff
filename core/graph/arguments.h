#pragma once

#include <utility>
#include <vector>

#include "core/graph/trace.h"

// A step works on copies of its arguments, which keep their storages from call to call, and on a GPU their addresses.
// A CPU needs no fixed address, so there the copy of a dense argument only borrows the argument's memory.
namespace tessera::detail::graphs {

/// Of an argument's copy. It has gaps and repeats where the argument has, though small ones, so that the same views
/// and contiguous() share memory with it.
Shape strides_of_copy(const Array& argument);
std::vector<Array> buffers_for(const std::vector<Array>& arguments);

/// Copies the arguments in, and when `finish` is called copies those that were edited back.
class ArgumentCopies {
 public:
  ArgumentCopies(const std::vector<Array>& given, const std::vector<Array>& copies);
  ~ArgumentCopies();
  ArgumentCopies(const ArgumentCopies&) = delete;
  ArgumentCopies& operator=(const ArgumentCopies&) = delete;

  /// Throws if working on copies may have made a difference.
  void finish(const Trace& trace) const;

 private:
  /// The argument's and its copy's.
  std::pair<uint64_t, uint64_t> versions_of(size_t index) const;
  bool is_edited(size_t index) const { return versions_of(index).second != versions_[index].second; }
  bool is_shared(size_t index, const Trace& trace) const;

  const std::vector<Array>& given_;
  const std::vector<Array>& copies_;
  std::vector<std::pair<uint64_t, uint64_t>> versions_;
};

}  // namespace tessera::detail::graphs
