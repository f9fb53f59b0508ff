"""Compares Tessera with the installed PyTorch on the samples of PyTorch's own OpInfo database.

    python opinfo.py RUNNER [--only REGEX] [--dtypes T...] [--max-elements N] [--seed N] [--spoil] [--details FILE]

RUNNER is runner.cpp, compiled. Needs torch, numpy, safetensors and expecttest. Exits with 1 on any disagreement.
Samples that Tessera's API cannot express, and differences that its documentation states, are counted apart.
"""

import argparse
import functools
import json
import math
import re
import subprocess
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TextIO

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_utils import noncontiguous_like
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, OpInfo, UnaryUfuncInfo

DTYPES = {
    torch.float32: "f32", torch.float64: "f64", torch.bfloat16: "bf16", torch.float16: "f16",
    torch.int64: "i64", torch.int32: "i32", torch.uint8: "u8", torch.bool: "bool",
}  # fmt: skip
TOLERANCES = {  # (relative, absolute)
    torch.float64: (1e-10, 1e-12), torch.float32: (1e-5, 1e-6),
    torch.float16: (2e-3, 1e-4), torch.bfloat16: (1.6e-2, 1e-4),
}  # fmt: skip
FAULTS = {"wrong": "(a) wrong", "crash": "(b) crashes", "refused": "(c) refused", "accepted": "(d) accepted"}
APART = {"inexpressible": "(e) inexpressible", "documented": "documented differences"}
RANDOM = re.compile(r"(new_)?empty(_like)?|rand(n|int)?(_like)?|multinomial|uniform|normal|bernoulli|exponential")

MANUAL = Path(__file__).resolve().parents[3] / "docs" / "from-pytorch.md"
NOT_FLOATING = "(i64|i32|u8|bool)"
PRODUCTS = r"(__r)?matmul(__)?|b?mm|baddbmm|einsum|add(mm|mv)(\.\w+)?|v?dot|mv|inner|tensordot"
# The words with which the manual states each difference, and patterns over "op dtype kind: detail" for its samples.
DOCUMENTED = {
    "Losses of 16-bit tensors are f32": [r"(_loss|kl_div|entropy\w*) b?f16 wrong: output 0 has dtype f32"],
    "Matrix products need floating-point tensors": [rf"^({PRODUCTS}) {NOT_FLOATING} refused: .* must be floating"],
    "Layers and losses need floating-point tensors": [
        rf"^(F\.\S+|(log_)?softmax) {NOT_FLOATING} refused: .* must be floating",
        rf"^(randn_like|bernoulli) {NOT_FLOATING} refused: .*floating",
    ],
    "Operations take dtypes for which PyTorch has no CPU kernel": [
        r"accepted: .*(not implemented for|does not support bool|Unsupported input type|either float or double)",
        r"accepted: (Subtraction|Negation), the `-` operator",
        r"^allclose \w+ accepted: \w+ did not match",
        r"one_hot i32 accepted",
    ],
    "Indices are i64 or i32": [r"refused: gather: the indices are u8"],
    "Either operand may be a number": [r"accepted: \w+\(\).*(got \(\w+, \w+\)|must be Tensor, not \w+)"],
    "`any` and `all` of u8 are bool": [r"^(any|all) u8 wrong: output 0 has dtype bool"],
    "`pairwise_distance` and `softmin` of u8 do not wrap around": [r"^F\.(pairwise_distance|softmin\S*) u8 wrong"],
    "`arange` with fractional arguments and an integer dtype": [rf"^arange {NOT_FLOATING} wrong: output 0 \["],
    "`squeeze({})` removes every dimension of size 1": [r"^squeeze\.multiple \w+ wrong: output 0 has shape \[\]"],
    "`clamp` passes the gradient at a bound that is a number": [r"^clamp\w* \w+ wrong: gradient 0 .*, not -?0\.0\b"],
    "Some gradients are finite where PyTorch's are NaN or infinite": [
        r"^xlogy \w+ wrong: gradient .* not (nan|-?inf) at \[-?0\.0,",
        r"^(copysign|hypot) \w+ wrong: gradient .* not (nan|-?inf) at \[.*(inf|nan|e\+3)",
        r"^F\.poisson_nll_loss \w+ wrong: gradient 1 .* not nan",
    ],
    "The gradients of `digamma`, `celu` and `hardsigmoid` are more exact": [
        r"^(digamma|F\.celu|F\.hardsigmoid) f64 wrong: gradient 0",
        r"^digamma \w+ wrong: gradient 0 .* is -?inf",
    ],
    "At NaN, an activation's gradient": [r"^F\.([cs]?elu|relu6|hardtanh|\w+shrink) \w+ wrong: gradient .* at \[nan\]"],
    "A few calls that PyTorch refuses succeed": [
        r"^F\.multi_margin_loss \w+ accepted: .* not differentiable with respect to argument 'weight'",
        r"^F\.group_norm any accepted: Expected .* to be greater than 0",
        r"^take_along_dim \w+ accepted: view size",
    ],
}


@dataclass
class Call:
    """One sample. Its tensors are listed apart, and `Slot`s stand for them in the arguments."""

    dtype: str
    origin: str
    args: list[Any]
    kwargs: dict[str, Any]
    tensors: list[Tensor] = field(default_factory=list)
    requires_grad: list[bool] = field(default_factory=list)


@dataclass(frozen=True)
class Slot:
    index: int


@dataclass
class Batch:
    """The samples of one OpInfo entry, or of its in-place form."""

    label: str
    key: str  # In the runner's table.
    op: OpInfo
    in_place: bool
    is_stand_in: bool
    calls: list[Call] = field(default_factory=list)


Results = dict[str, Tensor]  # By role, such as "output 0" or "gradient 1".
Verdict = tuple[Call, str, str]  # With a kind and its detail.


def walk(value: Any, leaf: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: walk(item, leaf) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(walk(item, leaf) for item in value)
    return leaf(value)


def memory_of(tensor: Tensor) -> Tensor:
    """All that lies between a tensor's first and last elements."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span if tensor.numel() else 0,), (1,))


def is_elementwise(op: OpInfo) -> bool:
    return isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo)


# Drawing


def make_call(dtype: str, origin: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
    call = Call(dtype, origin, [], {})

    def slot(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        call.tensors.append(value.detach())
        call.requires_grad.append(value.requires_grad)
        return Slot(len(call.tensors) - 1)

    call.args, call.kwargs = walk(list(args), slot), walk(kwargs, slot)
    return call


def simplified(name: str, args: list[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]] | None:
    """A second form of a sample, for calls that OpInfo's own seldom reach."""

    def number(value: Any) -> Any:
        return value.flatten()[-1].item() if isinstance(value, Tensor) and value.numel() else value

    if name.startswith("clamp"):
        return [args[0], *map(number, args[1:])], kwargs
    if name.endswith(".multi_margin_loss") and kwargs.get("weight") is not None:
        return args, kwargs | {"weight": kwargs["weight"].detach()}
    return None


def tracked(value: Any) -> Any:
    return value.detach().requires_grad_(value.is_floating_point()) if isinstance(value, Tensor) else value


def column_major(tensor: Tensor) -> Tensor:
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def spoiled(call: Call) -> Iterator[Call]:
    """Not from OpInfo, which has extremal values only for elementwise ops: ties, then a NaN or an infinity."""
    for index, tensor in enumerate(call.tensors):
        if tensor.is_floating_point() and tensor.numel() > 1:
            middle = torch.arange(tensor.numel()).view(tensor.shape) == tensor.numel() // 2
            edits = {"ties": (tensor / 4).round() + 0} if index == 0 else {}
            edits |= {str(value): tensor.masked_fill(middle, value) for value in (math.nan, math.inf, -math.inf)}
            for origin, edited in edits.items():
                yield replace(call, origin=origin, tensors=[*call.tensors[:index], edited, *call.tensors[index + 1 :]])


def draw(op: OpInfo, options: argparse.Namespace) -> Iterator[Call]:
    """Yields OpInfo's samples in every type, and in more layouts. Types that PyTorch refuses are tried too."""
    for dtype, name in DTYPES.items():
        if name not in options.dtypes:
            continue
        torch.manual_seed(options.seed)
        supported = dtype in op.supported_dtypes("cpu")
        with_grad = op.supports_autograd and dtype.is_floating_point and supported
        try:
            samples = list(op.sample_inputs("cpu", dtype, requires_grad=with_grad, set_seed=False))
        except Exception:
            if supported:
                raise
            continue
        if supported and op.reference_inputs_func:  # Not all of these can be asked for gradients.
            for sample in op.reference_inputs("cpu", dtype, set_seed=False):
                samples.append(sample.transform(tracked) if with_grad else sample)
        for sample in samples:
            if op.name == "__getitem__" and isinstance(sample.args[0], list):
                sample.args = ((sample.args[0],),)  # JSON has no tuples, so an index that is a list stands in one.
            arguments = ([sample.input, *sample.args], sample.kwargs)
            for origin, form in (("drawn", arguments), ("simplified", simplified(op.name, *arguments))):
                call = make_call(name, origin, *form) if form else None
                if not call or any(t.numel() > options.max_elements for t in call.tensors):
                    continue
                yield call
                if supported and any(t.numel() > 1 and t.is_contiguous() for t in call.tensors):
                    yield replace(call, origin="gapped", tensors=[noncontiguous_like(t) for t in call.tensors])
                if dtype == torch.float32 and any(t.dim() > 1 for t in call.tensors):
                    yield replace(call, origin="column-major", tensors=[column_major(t) for t in call.tensors])
                if dtype == torch.float32 and any(call.requires_grad):
                    yield replace(call, origin="no grad", requires_grad=[False] * len(call.tensors))
                if dtype == torch.float32 and options.spoil and not is_elementwise(op):
                    yield from spoiled(call)
    for error in op.error_inputs("cpu") if op.error_inputs_func else ():
        sample = error.sample_input
        yield make_call("any", "error input", [sample.input, *sample.args], sample.kwargs)


def batches(table: dict[str, bool], options: argparse.Namespace) -> Iterator[Batch]:
    for op in op_db:
        label = ".".join(filter(None, (op.name, op.variant_test_name)))
        if not re.search(options.only, label) or not DTYPES.keys() & op.supported_dtypes("cpu"):
            continue
        calls: list[Call] = []
        for suffix in ("", "_"):
            key = next((name + suffix for name in (label, op.name) if name + suffix in table), None)
            if key:
                calls = calls or list(draw(op, options))
                yield Batch(label.replace("nn.functional.", "F.") + suffix, key, op, bool(suffix), table[key], calls)


def encode(value: Any) -> Any:
    if isinstance(value, Slot):
        return {"tensor": value.index}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, slice):
        return {"slice": [value.start, value.stop, value.step]}
    if isinstance(value, torch.dtype | torch.device | torch.memory_format):
        return str(value).removeprefix("torch.")
    if value is None or isinstance(value, str | float) or (isinstance(value, int) and -(2**63) <= value < 2**63):
        return value
    return {"other": type(value).__name__}


def foreign(tensor: Tensor) -> bool:
    return tensor.dtype not in DTYPES or tensor.layout != torch.strided or tensor.dim() > 8


def write(batch: Batch, stem: str) -> None:
    """Writes the samples whose tensors Tessera can hold."""
    pool, calls = {}, []
    for call in batch.calls:
        if any(map(foreign, call.tensors)):
            continue
        specs = []
        for tensor, requires_grad in zip(call.tensors, call.requires_grad, strict=True):
            name = str(id(tensor))
            if name not in pool:
                pool[name] = memory_of(tensor).clone()
            specs.append(
                {"memory": name, "shape": tensor.shape, "strides": tensor.stride(), "requires_grad": requires_grad}
            )
        args, kwargs = walk((call.args, call.kwargs), encode)
        calls.append({"args": args, "kwargs": kwargs, "tensors": specs, "in_place": batch.in_place})
    save_file(pool, f"{stem}.in.safetensors")
    Path(f"{stem}.in.json").write_text(json.dumps({"op": batch.key, "calls": calls}))


# Comparing


@functools.cache
def cotangent(shape: torch.Size, dtype: torch.dtype, index: int) -> Tensor:
    """The gradient that is fed to output `index`, as in runner.cpp."""
    return (((torch.arange(shape.numel()) + index) * 37 % 61 - 30.5) / 16).to(dtype).view(shape)


def reference(batch: Batch, call: Call, widen: bool = False) -> Results:
    """PyTorch's outputs, gradients and edited inputs, under the runner's names; with `widen`, computed in f64."""
    originals = [memory_of(t).double() if widen and t.is_floating_point() else memory_of(t) for t in call.tensors]
    memories = [memory.clone() for memory in originals]
    leaves = [
        memory.as_strided(tensor.shape, tensor.stride()).detach().requires_grad_(requires_grad)
        for memory, tensor, requires_grad in zip(memories, call.tensors, call.requires_grad, strict=True)
    ]
    inputs = [t.clone() if batch.in_place and i == 0 and t.requires_grad else t for i, t in enumerate(leaves)]
    args, kwargs = walk((call.args, call.kwargs), lambda v: inputs[v.index] if isinstance(v, Slot) else v)
    result = (batch.op.inplace_variant if batch.in_place else batch.op.op)(*args, **kwargs)
    if isinstance(result, int | float):
        result = torch.tensor(result, dtype=torch.float64 if isinstance(result, float) else None)
    outputs = [result] if isinstance(result, Tensor) else list(result)
    found = {f"output {i}": output.detach() for i, output in enumerate(outputs)}
    if roots := [(y, cotangent(y.shape, y.dtype, i)) for i, y in enumerate(outputs) if y.requires_grad]:
        try:
            torch.autograd.backward(*zip(*roots, strict=True))
        except RuntimeError:
            found["no backward"] = None
    for i, leaf in enumerate(leaves):
        if leaf.grad is not None:
            found[f"gradient {i}"] = leaf.grad
        if not torch.equal(memories[i].view(torch.uint8), originals[i].view(torch.uint8)):
            found[f"memory {i}"] = memories[i]
    return found


def close(got: Tensor, want: Tensor, dtype: torch.dtype, pointwise: bool) -> Tensor:
    """Where two f64 tensors agree. The rounding errors of a sum scale with its terms, not with its result."""
    relative, absolute = TOLERANCES[dtype]
    if not pointwise:
        absolute += relative * max(1, want.nan_to_num(0, 0, 0).abs().max().item())
    return torch.isclose(got, want, relative, absolute, equal_nan=True)


def difference(
    role: str, got: Tensor, want: Tensor, exact: Callable[[], Results], pointwise: bool
) -> tuple[int, float, float] | None:
    """Describes the first element that matches neither PyTorch's result nor, as closely as that, its f64 one."""
    if torch.equal(got, want):
        return None
    good = got == want
    if want.is_floating_point():
        dtype, got, want = want.dtype, got.double(), want.double()
        good = close(got, want, dtype, pointwise)
        if not good.all() and dtype != torch.float64 and (best := exact().get(role)) is not None:
            good |= close(got, best.to(dtype).double(), dtype, pointwise)
            good |= ((got - best).abs() <= (want - best).abs()) & want.isfinite() & best.isfinite()
            good |= ~got.isfinite() & ~want.isfinite() & best.isfinite() & (not pointwise)  # Both sums overflowed.
    if good.all():
        return None
    place = int((~good).flatten().nonzero()[0])
    return place, got.flatten()[place].item(), want.flatten()[place].item()


def is_arbitrary(batch: Batch, call: Call, role: str) -> bool:
    """Whether PyTorch leaves these values open: random ones, the order of ties, or edits of overlapping elements."""
    name = batch.op.name
    if name.endswith(("dropout", "dropout2d", "dropout3d")):
        return call.kwargs.get("training", True) and 0 < call.kwargs.get("p", 0.5) < 1
    if name in ("topk", "kthvalue", "sort", "argsort") and not call.kwargs.get("stable"):
        has_ties = call.tensors[0].unique().numel() < call.tensors[0].numel()
        return has_ties and (role != "output 0" or name == "argsort")
    if name == "index_copy" and role == "gradient 2":  # Of the source, where a slice is written twice.
        return bool(call.tensors[1].unique().numel() < call.tensors[1].numel())
    if batch.in_place and not (target := call.tensors[0]).is_contiguous():
        places = torch.arange(memory_of(target).numel()).as_strided(target.shape, target.stride())
        if places.unique().numel() < places.numel():
            return True
    return bool(RANDOM.fullmatch(name) or call.kwargs.get("dropout_p"))


def judge(batch: Batch, call: Call, outcome: dict[str, str], got: Results) -> tuple[str, str]:
    """Returns a kind and its detail."""
    for kind in ("inexpressible", "crash"):
        if kind in outcome:
            return kind, outcome[kind]
    try:
        want = reference(batch, call)
    except Exception as error:
        if "refused" in outcome:
            return "agree", "both refuse"
        if batch.is_stand_in or batch.op.name.startswith("__"):
            return "inexpressible", "a check that belongs to PyTorch's spelling"
        return "accepted", str(error).splitlines()[0]
    if "refused" in outcome:
        return "refused", outcome["refused"]
    if "no backward" in want:
        want, got = ({role: t for role, t in side.items() if role.startswith("output")} for side in (want, got))
    elif "backward" in outcome:
        return "refused", "in backward: " + outcome["backward"]

    @functools.cache
    def exact() -> Results:
        try:
            return reference(batch, call, widen=True)
        except Exception:
            return {}

    dtype_fault = ""
    for role in sorted(want.keys() | got.keys(), key=lambda role: (not role.startswith("output"), role)):
        arbitrary = is_arbitrary(batch, call, role)
        if role.startswith("memory"):
            if arbitrary:
                continue
            for side in (want, got):
                side.setdefault(role, memory_of(call.tensors[int(role.split()[1])]))
        if role not in got or role not in want:
            return "wrong", f"{role} is {'missing' if role in want else 'not expected'}"
        a, b = got[role], want[role]
        if a.shape != b.shape:
            return "wrong", f"{role} has shape {list(a.shape)}, not {list(b.shape)}"
        if role.startswith("gradient") and b.dtype.itemsize == 2:
            a = a.to(b.dtype)  # "16-bit tensors: their gradients and losses are f32."
        if a.dtype != b.dtype:
            dtype_fault = dtype_fault or f"{role} has dtype {DTYPES[a.dtype]}, not {DTYPES.get(b.dtype, b.dtype)}"
            a = a.to(b.dtype)
        pointwise = is_elementwise(batch.op) and b.numel() == want["output 0"].numel()
        if not arbitrary and (found := difference(role, a, b, exact, pointwise)):
            place, value, expected = found
            operands = ""
            if pointwise and not role.startswith("memory"):
                operands = f" at {[t.expand(want['output 0'].shape).flatten()[place].item() for t in call.tensors]}"
            return "wrong", f"{role} [{place}] is {value}, not {expected}{operands}"
    if dtype_fault:
        return "wrong", dtype_fault
    if is_arbitrary(batch, call, "output 0"):
        return "agree", "in shape and type only"
    return "agree", "in values and gradients" if "gradient 0" in want else "in values"


def documented(line: str) -> str | None:
    return next((words for words, patterns in DOCUMENTED.items() if any(re.search(p, line) for p in patterns)), None)


def verdicts(batch: Batch, stem: str) -> Iterator[Verdict]:
    outcomes = enumerate(json.loads(Path(f"{stem}.out.json").read_text()))
    results: dict[int, Results] = defaultdict(dict)
    for name, tensor in load_file(f"{stem}.out.safetensors").items():
        number, role = name.split("/")
        results[int(number)][role] = tensor
    for call in batch.calls:
        if any(map(foreign, call.tensors)):
            yield call, "inexpressible", "a tensor's type or rank"
            continue
        index, outcome = next(outcomes)
        kind, detail = judge(batch, call, outcome, results[index])
        line = f"{batch.label} {call.dtype} {kind}: {detail}"
        if kind in FAULTS and (words := documented(line)):
            kind, detail = "documented", words
        yield call, kind, detail


def show(call: Call) -> str:
    def text(value: Any) -> Any:
        if not isinstance(value, Slot):
            return value
        tensor = call.tensors[value.index]
        strides = "" if tensor.is_contiguous() else f" strides {list(tensor.stride())}"
        values = f" {tensor.tolist()}" if 0 < tensor.numel() <= 4 else ""
        return f"{DTYPES.get(tensor.dtype, tensor.dtype)}{list(tensor.shape)}{strides}{values}"

    args, kwargs = walk((call.args, call.kwargs), text)
    return ", ".join([*map(str, args), *(f"{name}={value}" for name, value in kwargs.items())])


def report(batch: Batch, rows: list[Verdict], details: TextIO | None) -> None:
    """Prints an op's counts, and the smallest sample of each different fault."""
    counts = Counter(kind for _, kind, _ in rows)
    others = "".join(f", {counts[kind]} {kind}" for kind in FAULTS | APART if counts[kind])
    print(f"{batch.label}: {counts['agree']} agree{others}")
    groups = defaultdict(list)
    for call, kind, detail in rows:
        if kind in FAULTS:
            groups[kind, re.sub(r"\[.*?\]|-?\d[\d.e+-]*", "", detail)].append((call, detail))
        if details and kind != "agree":
            row = {"op": batch.label, "dtype": call.dtype, "origin": call.origin, "kind": kind, "detail": detail}
            print(json.dumps(row | {"call": show(call)}), file=details)
    for (kind, _), members in groups.items():
        call, detail = min(members, key=lambda member: sum(t.numel() for t in member[0].tensors))
        dtypes = " ".join(dict.fromkeys(member.dtype for member, _ in members))
        print(f"    {kind} x{len(members)} ({dtypes}): ({show(call)}): {detail}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runner", type=lambda path: Path(path).resolve())
    parser.add_argument("--only", default="", help="a pattern for OpInfo names")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES.values(), default=DTYPES.values())
    parser.add_argument("--max-elements", type=int, default=100_000, help="leaves out samples with a larger tensor")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--spoil", action="store_true", help="adds ties, NaNs and infinities to the other ops' samples")
    parser.add_argument(
        "--details", type=argparse.FileType("w"), help="gets a JSON line for each sample not in agreement"
    )
    options = parser.parse_args()
    if unstated := [words for words in DOCUMENTED if words not in MANUAL.read_text()]:
        sys.exit(f"{MANUAL} does not state these differences: {unstated}")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    work = list(batches(json.loads(subprocess.check_output([options.runner, "--list"])), options))
    totals: Counter[str] = Counter()
    agreements: Counter[str] = Counter()
    covered = set()
    with tempfile.TemporaryDirectory() as directory:
        for batch in work:
            write(batch, f"{directory}/{batch.label}")
        subprocess.run([options.runner, directory], check=True)
        for batch in work:
            rows = list(verdicts(batch, f"{directory}/{batch.label}"))
            report(batch, rows, options.details)
            totals.update(kind for _, kind, _ in rows)
            agreements.update(detail for _, kind, detail in rows if kind == "agree")
            if any(kind != "inexpressible" for _, kind, _ in rows):
                covered.add(batch.op.name)
    faults = sum(totals[kind] for kind in FAULTS)
    print("; ".join(f"{title}: {totals[kind]}" for kind, title in (FAULTS | APART).items()))
    print("agree:", "; ".join(f"{count} {how}" for how, count in agreements.most_common()))
    known = {op.name for op in op_db}
    print(f"{totals['agree']} of {totals['agree'] + faults} samples agree; {len(covered)} ops of {len(known)} covered")
    return 1 if faults or not work else 0


if __name__ == "__main__":
    sys.exit(main())
