#pragma once

#include "table.h"

// Repeating, scans, einsum, norms, bounds and random draws.
namespace opinfo::composed_table {

inline Tensor call_repeat_interleave(Args& a) {
  const auto dim = a["dim"].optional<int64_t>();
  if (!a["repeats"].is_tensor()) return a.x().repeat_interleave(a["repeats"].as<int64_t>(), dim);
  return a.x().repeat_interleave(a["repeats"].as<Tensor>(), dim, a["output_size"].optional<int64_t>());
}

inline Tensors call_tensor_split(Args& a) {
  if (a["at"].is_tensor()) return a.x().tensor_split(a["at"].as<Tensor>(), a["dim"]);
  if (a["at"].is_list()) return a.x().tensor_split(a["at"].as<Integers>(), a["dim"]);
  return a.x().tensor_split(a["at"].as<int64_t>(), a["dim"]);
}

/// The tensors of the arguments that have these names, each of which is a tensor, a list or None.
inline Tensors tensors_of(Args& a, const std::vector<std::string>& names) {
  Tensors all;
  for (const std::string& name : names) {
    for (const Value& item : a[name].items()) all.push_back(item);
  }
  return all;
}

inline Tensors for_each_input(Args& a, Tensor (*function)(const Tensor&)) {
  Tensors results = tensors_of(a, {"input"});
  for (Tensor& result : results) result = function(result);
  return results;
}

inline Tensor call_eye(Args& a) {
  return a["m"].is_none() ? eye(a["n"], options(a)) : eye(a["n"], a["m"].as<int64_t>(), options(a));
}

inline Scalar number(const Value& value) {
  if (!value.is_tensor()) return value;
  if (value.as<Tensor>().dim() != 0) value.reject();
  return value.as<Tensor>().item<double>();
}

inline Outputs call_median(Args& a) {
  if (a["dim"].is_none()) return a.x().median();
  return a.x().median(a["dim"], a["keepdim"]);
}

inline Tensor call_norm(Args& a, const std::string& order) {
  return vector_norm(typed(a), a[order].value == "fro" ? 2 : a[order].as<double>(), a["dim"], a["keepdim"]);
}

/// PyTorch gives the sum or product of integers the dtype that was asked for.
inline Tensor as_asked(Args& a, const Tensor& result) {
  return result.to(a["dtype"].optional<DType>().value_or(result.dtype()));
}

inline std::optional<TensorOrScalar> bound(Args& a, const std::string& name) {
  return a[name].optional<TensorOrScalar>();
}

inline Tensor clamp_in_place(Args& a) {
  if (a["min"].is_tensor() || a["max"].is_tensor()) return a.x().clamp_(bound(a, "min"), bound(a, "max"));
  return a.x().clamp_(a["min"].optional<Scalar>(), a["max"].optional<Scalar>());
}

inline LikeOptions like(Args& a) {
  return {.dtype = a["dtype"].optional<DType>(), .requires_grad = a["requires_grad"]};
}

inline Tensor call_randint_like(Args& a) {
  if (a["high"].is_none()) return randint_like(a.x(), 0, a["low"], like(a));
  return randint_like(a.x(), a["low"], a["high"], like(a));
}

inline Tensor call_normal(Args& a) {
  if (a["size"].is_none()) return normal(a["mean"], a["std"]);
  return empty(a["size"], options(a)).normal_(a["mean"], a["std"]);
}

// clang-format off
inline const Table rows = {
    OP("repeat", "input repeats", a.x().repeat(a["repeats"])),
    OP("tile", "input dims", a.x().tile(a["dims"])),
    OP("repeat_interleave", "input repeats dim=null output_size=null", call_repeat_interleave(a)),
    OP("roll", "input shifts dims=null", a.x().roll(a["shifts"], a["dims"])),
    OP("unfold", "input dim size step", a.x().unfold(a["dim"], a["size"], a["step"])),
    OP("tensor_split", "input at dim=0", call_tensor_split(a)),
    OP("diagonal", "input offset=0 dim1=0 dim2=1", a.x().diagonal(a["offset"], a["dim1"], a["dim2"])),
    OP("atleast_1d", "input", for_each_input(a, atleast_1d)),
    OP("atleast_2d", "input", for_each_input(a, atleast_2d)),
    OP("atleast_3d", "input", for_each_input(a, atleast_3d)),
    OP("expand_as", "input other", a.x().expand_as(a["other"])),
    OP("view_as", "input other", a.x().view_as(a["other"])),
    OP("reshape_as", "input other", a.x().reshape_as(a["other"])),
    OP("meshgrid", "input b=null c=null d=null indexing=\"ij\"",
       meshgrid(tensors_of(a, {"input", "b", "c", "d"}), a["indexing"].choose<MeshgridIndexing>({"ij", "xy"}))),
    OP("linspace", "start end steps" MAKE, linspace(number(a["start"]), number(a["end"]), a["steps"], options(a))),
    OP("eye", "n m=null" MAKE, call_eye(a)),

    OP("prod", "input dim=null keepdim=false dtype=null", as_asked(a, typed(a).prod(a["dim"], a["keepdim"]))),
    OP("cumprod", "input dim dtype=null", as_asked(a, typed(a).cumprod(a["dim"]))),
    OP("cummax", "input dim", a.x().cummax(a["dim"])),
    OP("cummin", "input dim", a.x().cummin(a["dim"])),
    OP("median", "input dim=null keepdim=false", call_median(a)),
    OP("diff", "input n=1 dim=-1 prepend=null append=null", a.x().diff(a["n"], a["dim"], a["prepend"], a["append"])),

    OP("einsum", "input equation", einsum(a["equation"].value.get<std::string>(), a["input"])),
    OP("mm", "input other", a.x().mm(a["other"])),
    OP("bmm", "input other", a.x().bmm(a["other"])),
    OP("outer", "input other", a.x().outer(a["other"])),
    OP("baddbmm", "input batch1 batch2 beta=1 alpha=1", a.x().baddbmm(a["batch1"], a["batch2"], a["beta"], a["alpha"])),
    OP("linalg.solve_triangular", "input b upper left=true unitriangular=false",
       solve_triangular(a.x(), a["b"], {a["upper"], a["left"], a["unitriangular"]})),
    OP("linalg.vector_norm", "input ord=2 dim=null keepdim=false dtype=null", call_norm(a, "ord")),
    OP("norm", "input p=2 dim=null keepdim=false dtype=null", call_norm(a, "p")),

    BINARY("xlogy", xlogy(lhs(a), rhs(a))),
    OP("nan_to_num", "input nan=null posinf=null neginf=null",
       a.x().nan_to_num(a["nan"].optional<double>().value_or(0), a["posinf"].optional<double>(),
                        a["neginf"].optional<double>())),
    OP("clamp", "input min=null max=null", a.x().clamp(bound(a, "min"), bound(a, "max"))),
    OP("clamp_", "input min=null max=null", clamp_in_place(a)),
    OP("clamp_min", "input min", a.x().clamp_min(a["min"])),
    OP("clamp_max", "input max", a.x().clamp_max(a["max"])),

    OP("rand_like", "input" MAKE, rand_like(a.x(), like(a))),
    OP("randn_like", "input" MAKE, randn_like(a.x(), like(a))),
    OP("randint_like", "input low high=null" MAKE, call_randint_like(a)),
    UNARY(bernoulli),
    OP("normal", "mean std size=null layout=null" MAKE, a["layout"], call_normal(a)),
    OP("normal.in_place", "input mean=0 std=1", a.x().normal_(a["mean"], a["std"])),
    OP("normal.in_place_", "input mean=0 std=1", a.x().normal_(a["mean"], a["std"])),
    OP("uniform_", "input from=0 to=1", a.x().uniform_(a["from"], a["to"])),
    OP("exponential_", "input lambd=1", a.x().exponential_(a["lambd"])),
};
// clang-format on

}  // namespace opinfo::composed_table
