#pragma once

#include "table.h"

// Reductions, views, indexing and creation.
namespace opinfo::tensors_table {

inline Tensor item(const Tensor& x) {
  if (is_floating_point(x.dtype())) return full({}, x.item<double>(), {.dtype = DType::f64});
  return x.dtype() == DType::boolean ? full({}, x.item<bool>()) : full({}, x.item<int64_t>());
}

inline Tensor call_arange(Args& a) {
  if (a["end"].value.is_null()) return arange(a["start"].as<Scalar>(), options(a));
  return arange(a["start"].as<Scalar>(), a["end"].as<Scalar>(), a["step"].as<Scalar>(), options(a));
}

inline Tensor call_randint(Args& a) {
  if (a["size"].value.is_null()) return randint(0, a["low"], a["high"], options(a));
  return randint(a["low"], a["high"], a["size"], options(a));
}

inline Tensor call_to(Args& a) {
  // The input; a device, a dtype, both or another tensor; and then non_blocking and copy.
  const std::vector<Value> given = a["arguments"].items();
  Tensor x = given[0];
  std::vector<bool> flags;
  for (size_t i = 1; i < given.size(); ++i) {
    if (given[i].is_tensor()) x = x.type_as(given[i]);
    if (given[i].is_string()) x = given[i].value == "cpu" ? x.cpu() : x.to(given[i].as<DType>());
    if (given[i].value.is_boolean()) flags.push_back(given[i].as<bool>());
  }
  return laid_out(a, flags.size() > 1 && flags[1] ? x.clone() : x);
}

inline int64_t whole_number(const Value& value) {
  if (!value.is_tensor()) return value;
  const Tensor number = value;
  if (number.dim() != 0 || (number.dtype() != DType::i64 && number.dtype() != DType::i32)) value.reject();
  return number.item<int64_t>();
}

/// Sums of integers are i64, so a `dtype` argument applies to the result as well.
inline Tensor as_asked(Args& a, const Tensor& x) { return x.to(a["dtype"].optional<DType>().value_or(x.dtype())); }

inline Tensor like(Args& a, const Tensor& made) { return a["requires_grad"].as<bool>() ? made.requires_grad_() : made; }

#define REDUCE(f) OP(#f, "input dim=null keepdim=false dtype=null", as_asked(a, typed(a).f(a["dim"], a["keepdim"])))
#define VARIANCE " keepdim=false correction=null"

// clang-format off
inline const Table rows = {
    REDUCE(sum), REDUCE(mean), REDUCE(logsumexp), REDUCE(amax), REDUCE(amin), REDUCE(any), REDUCE(all),
    OP("var", "input dim=null unbiased=true" VARIANCE, a.x().var(a["dim"], variance(a))),
    OP("std", "input dim=null unbiased=true" VARIANCE, a.x().std(a["dim"], variance(a))),
    OP("var.unbiased", "input unbiased" VARIANCE, a.x().var({}, variance(a))),
    OP("std.unbiased", "input unbiased" VARIANCE, a.x().std({}, variance(a))),
    OP("max.reduction_no_dim", "input", a.x().max()), OP("min.reduction_no_dim", "input", a.x().min()),
    OP("max.reduction_with_dim", "input dim keepdim=false", a.x().max(a["dim"], a["keepdim"])),
    OP("min.reduction_with_dim", "input dim keepdim=false", a.x().min(a["dim"], a["keepdim"])),
    OP("argmax", "input dim=null keepdim=false", a.x().argmax(a["dim"].optional<int64_t>(), a["keepdim"])),
    OP("argmin", "input dim=null keepdim=false", a.x().argmin(a["dim"].optional<int64_t>(), a["keepdim"])),
    OP("topk", "input k dim=-1 largest=true sorted=true", a.x().topk(a["k"], a["dim"], a["largest"])),
    OP("sort", "input dim=-1 descending=false stable=true", a["stable"], a.x().sort(a["dim"], a["descending"])),
    OP("argsort", "input dim=-1 descending=false stable=true", a["stable"], a.x().argsort(a["dim"], a["descending"])),
    OP("cumsum", "input dim dtype=null", as_asked(a, typed(a).cumsum(a["dim"]))),

    OP("item", "input", item(a.x())),
    OP("to", "*arguments memory_format=null", call_to(a)),
    OP("clone", "input memory_format=null", laid_out(a, a.x().clone())),
    OP("contiguous", "input memory_format=\"contiguous_format\"", laid_out(a, a.x())),
    OP("t", "input", a.x().t()),
    OP("view", "input shape", a.x().view(a["shape"])),
    OP("reshape", "input shape", a.x().reshape(a["shape"])),
    OP("expand", "input shape", a.x().expand(a["shape"])),
    OP("flatten", "input start_dim=0 end_dim=-1", a.x().flatten(a["start_dim"], a["end_dim"])),
    OP("unflatten", "input dim sizes", a.x().unflatten(a["dim"], a["sizes"])),
    OP("squeeze", "input dim=null", a.x().squeeze(a["dim"])),
    OP("unsqueeze", "input dim", a.x().unsqueeze(a["dim"])),
    OP("transpose", "input dim0 dim1", a.x().transpose(a["dim0"], a["dim1"])),
    OP("permute", "input dims", a.x().permute(a["dims"])),
    OP("narrow", "input dim start length", a.x().narrow(a["dim"], whole_number(a["start"]), a["length"])),
    OP("slice", "input dim=0 start=null end=null step=1",
       a.x().slice(a["dim"], a["start"].optional<int64_t>(), a["end"].optional<int64_t>(), a["step"])),
    OP("select", "input dim index", a.x().select(a["dim"], a["index"])),
    OP("split", "input size dim=0", a.x().split(a["size"], a["dim"])),
    OP("split_with_sizes", "input sizes dim=0", a.x().split_with_sizes(a["sizes"], a["dim"])),
    OP("chunk", "input chunks dim=0", a.x().chunk(a["chunks"], a["dim"])),
    OP("unbind", "input dim=0", a.x().unbind(a["dim"])),

    OP("gather", "input dim index", a.x().gather(a["dim"], a["index"])),
    OP("index_select", "input dim index", a.x().index_select(a["dim"], a["index"])),
    OP("scatter_add", "input dim index src", a.x().scatter_add(a["dim"], a["index"], a["src"])),
    OP("flip", "input dims", a.x().flip(a["dims"])),
    OP("tril", "input diagonal=0", tril(a.x(), a["diagonal"])),
    OP("triu", "input diagonal=0", triu(a.x(), a["diagonal"])),
    OP("cat", "input dim=0", cat(a["input"], a["dim"])),
    OP("stack", "input dim=0", stack(a["input"], a["dim"])),

    OP("empty", "size" MAKE, empty(a["size"], options(a))),
    OP("zeros", "size" MAKE, zeros(a["size"], options(a))),
    OP("ones", "size" MAKE, ones(a["size"], options(a))),
    OP("randn", "size" MAKE, randn(a["size"], options(a))),
    OP("full", "size value" MAKE, full(a["size"], a["value"], options(a))),
    OP("arange", "start=0 end=null step=1" MAKE, call_arange(a)),
    OP("randint", "low high size=null" MAKE, call_randint(a)),
    OP("empty_like", "input" MAKE, like(a, empty_like(typed(a)))),
    OP("zeros_like", "input" MAKE, like(a, zeros_like(typed(a)))),
    OP("ones_like", "input" MAKE, like(a, ones_like(typed(a)))),
    OP("full_like", "input value" MAKE, like(a, full_like(typed(a), a["value"]))),
    OP("multinomial", "input num_samples replacement=false", multinomial(a.x(), a["num_samples"], a["replacement"])),
};
// clang-format on

}  // namespace opinfo::tensors_table
