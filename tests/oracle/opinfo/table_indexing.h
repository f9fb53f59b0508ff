#pragma once

#include "table.h"

// Python's indexing, writing by index, searching and counting.
namespace opinfo::indexing_table {

inline indexing::TensorIndex one_index(const Value& item) {
  if (item.is_none()) return indexing::None;
  if (item.is_tensor()) return item.as<Tensor>();
  if (item.is_list()) return from_vector(item.as<Integers>());
  if (item.value.is_number()) return item.as<int64_t>();
  if (!item.value.contains("slice")) return indexing::Ellipsis;
  const auto bounds = Value{item.name, item.value["slice"], item.tensors}.items();
  return indexing::Slice(bounds[0].optional<int64_t>(), bounds[1].optional<int64_t>(), bounds[2].optional<int64_t>());
}

inline indexing::IndexList index_list(const Value& tuple) {
  std::vector<indexing::TensorIndex> indices;
  for (const Value& item : tuple.items()) indices.push_back(one_index(item));
  return indices;
}

/// Of PyTorch's deprecated `reduce`, "add" is `scatter_add`.
inline Tensor call_scatter(Args& a, bool in_place) {
  const Tensor x = a.x();
  if (a["reduce"].is_none()) {
    return in_place ? x.scatter_(a["dim"], a["index"], a["src"]) : x.scatter(a["dim"], a["index"], a["src"]);
  }
  a["reduce"].choose<int>({"add"});
  const Tensor index = a["index"];
  const Tensor source = a["src"].is_tensor() ? a["src"].as<Tensor>() : full(index.shape(), a["src"], x.options());
  return in_place ? x.scatter_add_(a["dim"], index, source) : x.scatter_add(a["dim"], index, source);
}

inline Tensor call_masked_fill(Args& a) {
  if (a["value"].is_tensor()) return a.x().masked_fill(a["mask"], a["value"].as<Tensor>());
  return a.x().masked_fill(a["mask"], a["value"].as<Scalar>());
}

inline Tensors call_unique(Args& a, bool consecutive) {
  const UniqueOptions wanted{a["return_inverse"], a["return_counts"], a["dim"].optional<int64_t>()};
  const auto [values, inverse, counts] = consecutive ? a.x().unique_consecutive(wanted) : a.x().unique(wanted);
  Tensors results{values, inverse, counts};
  std::erase_if(results, [](const Tensor& result) { return !result.defined(); });
  return results;
}

inline Tensor call_searchsorted(Args& a) {
  const bool right = a["side"].is_none() ? a["right"].as<bool>() : a["side"].choose<bool>({"left", "right"});
  return searchsorted(a.x(), a["values"], {a["out_int32"], right, a["sorter"]});
}

/// An operation and its in-place form.
// clang-format off
#define BOTH(f, signature, ...) OP(#f, signature, a.x().f(__VA_ARGS__)), OP(#f "_", signature, a.x().f##_(__VA_ARGS__))
#define UNIQUE " return_inverse=false return_counts=false dim=null"

inline const Table rows = {
    OP("__getitem__", "input index", a.x().index(index_list(a["index"]))),
    BOTH(index_put, "input indices values accumulate=false", index_list(a["indices"]), a["values"], a["accumulate"]),
    BOTH(index_add, "input dim index source alpha=1", a["dim"], a["index"], a["source"], a["alpha"]),
    BOTH(index_copy, "input dim index source", a["dim"], a["index"], a["source"]),
    BOTH(index_fill, "input dim index value", a["dim"], a["index"], a["value"]),
    BOTH(masked_scatter, "input mask source", a["mask"], a["source"]),
    OP("scatter", "input dim index src reduce=null", call_scatter(a, false)),
    OP("scatter_", "input dim index src reduce=null", call_scatter(a, true)),
    OP("scatter_add_", "input dim index src", a.x().scatter_add_(a["dim"], a["index"], a["src"])),
    OP("masked_fill", "input mask value", call_masked_fill(a)),
    OP("masked_fill_", "input mask value", a.x().masked_fill_(a["mask"], a["value"])),
    OP("masked_select", "input mask", a.x().masked_select(a["mask"])),

    OP("nonzero", "input as_tuple=false", a["as_tuple"].as<bool>() ? where(a.x()) : Tensors{a.x().nonzero()}),
    UNARY(argwhere),
    OP("searchsorted", "input values out_int32=false right=false side=null sorter=null", call_searchsorted(a)),
    OP("bucketize", "input boundaries out_int32=false right=false",
       bucketize(a["input"], a["boundaries"], {a["out_int32"], a["right"]})),
    OP("unique", "input sorted=true" UNIQUE, a["sorted"], call_unique(a, false)),
    OP("unique_consecutive", "input" UNIQUE, call_unique(a, true)),
    OP("bincount", "input weights=null minlength=0", a.x().bincount(a["weights"], a["minlength"])),
    OP("histc", "input bins=100 min=0 max=0", a.x().histc(a["bins"], a["min"], a["max"])),
    OP(F "one_hot", "input num_classes=-1", one_hot(a.x(), a["num_classes"])),
};
// clang-format on

#undef BOTH
#undef UNIQUE

}  // namespace opinfo::indexing_table
