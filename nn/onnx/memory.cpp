#include "nn/onnx/memory.h"

#include "core/array/array_ops.h"
#include "core/array/geometry.h"
#include "core/array/storage.h"
#include "core/errors/fail.h"

namespace tessera::detail::onnx {
namespace {

int64_t element_count(const Array& array) { return array.storage()->bytes() / element_size(array.dtype()); }

}  // namespace

Memory::Memory(Graph& graph, const NamedArrays& state)
    : graph_(graph), last_older_generation_(Storage::latest_generation()) {
  for (const auto& entry : state) state_.emplace(entry.second.storage().get(), entry);
}

Shape Memory::compact_shape(const Array& array) {
  Shape shape = array.shape();
  for (int dim = 0; dim < shape.size(); ++dim) {
    if (array.stride(dim) == 0) shape[dim] = 1;
  }
  return shape;
}

bool Memory::is_older(const Array& array) const { return array.storage()->generation() <= last_older_generation_; }

bool Memory::is_unseen(const Array& array) const {
  const auto found = contents_.find(array.storage()->generation());
  return !array.storage()->counts_all_writes() || (found != contents_.end() && found->second.is_unseen);
}

Value Memory::read(const Array& array) {
  const Value value = read_compact(array);
  return array.is_broadcast() ? graph_.expand(value, sizes_of(array.shape())) : value;
}

Value Memory::read_compact(const Array& array) {
  const Array compact = array.as_strided(compact_shape(array), array.strides(), array.offset());
  if (is_older(array)) return read_older(compact);
  Contents& contents = contents_[array.storage()->generation()];
  const bool is_unwritten = !contents.whole && contents.writes.empty();
  if (is_unwritten && !is_unseen(array) && array.storage()->version() > 0) {
    fail<Refusal>("export_onnx: {} reads a {} tensor that was computed out of sight, as on another thread",
                  module_label(graph_.module), array.shape());
  }
  if (is_unwritten || is_unseen(array)) return graph_.weight(clone(compact));

  const Region region = Region::of(compact);
  if (!contents.writes.empty()) {
    if (contents.writes.back().region == region) return contents.writes.back().value;
    contents.whole = apply_writes(graph_, contents.whole, contents.writes, element_count(array));
    contents.writes.clear();
  }
  if (contents.whole->value.dtype != array.dtype()) {
    fail<Refusal>("export_onnx: {} reads {} memory as {}, which ONNX cannot express", module_label(graph_.module),
                  contents.whole->value.dtype, array.dtype());
  }
  return read_region(graph_, *contents.whole, region);
}

Value Memory::read_older(const Array& array) {
  // Parameters may share a storage, as they do in a bucket.
  for (auto [entry, end] = state_.equal_range(array.storage().get()); entry != end; ++entry) {
    const auto& [name, values] = entry->second;
    const Region whole{values.shape(), values.strides()};
    const int64_t offset = array.offset() - values.offset();
    if (values.dtype() != array.dtype() || !whole.covers(values.numel()) || offset < 0 ||
        offset + extent_of(array.shape(), array.strides()) > values.numel()) {
      continue;
    }
    if (!named_weights_.contains(name)) named_weights_[name] = graph_.weight(values, name);
    return read_region(graph_, {whole, named_weights_[name]}, {array.shape(), array.strides(), offset});
  }
  const uint64_t generation = array.storage()->generation();
  for (auto [entry, end] = unnamed_weights_.equal_range(generation); entry != end; ++entry) {
    const Piece& known = entry->second;
    if (known.region == Region::of(array) && known.value.dtype == array.dtype()) return known.value;
  }
  // The model may hold the address, and change these values before the next call.
  const Value value = graph_.weight(array.storage()->counts_all_writes() ? array : clone(array));
  unnamed_weights_.emplace(generation, Piece{Region::of(array), value});
  return value;
}

void Memory::write(const Array& array, const Value& value) {
  Contents& contents = contents_[array.storage()->generation()];
  const Piece piece{Region::of(array), graph_.cast(value, array.dtype())};
  const int64_t count = element_count(array);
  if (piece.region.covers(count)) {
    contents = {.whole = piece};
    return;
  }
  if (contents.is_unseen)
    contents = {.whole = Piece{{{count}, {1}}, graph_.weight(clone(array.as_strided({count}, {1}, 0)))}};
  contents.writes.push_back(piece);
}

void Memory::write_unseen(const Array& array) { contents_[array.storage()->generation()] = {.is_unseen = true}; }

}  // namespace tessera::detail::onnx
