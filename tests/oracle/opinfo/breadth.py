"""Ranks the PyTorch operations that Tessera lacks by how many published model files use them.

    python breadth.py

Reads the installed transformers, timm and torchvision without importing them. It sees the names that a file itself
uses: not their arguments, not indexing, and not what the file's imported helpers call. Tessera's operations are read
from its public headers. Exits with 1 if they cover too few of the files.
"""

import ast
import importlib.util
import re
import sys
from collections import Counter
from pathlib import Path

import torch

SOURCES = {"transformers": "models/*/modeling_*.py", "timm": "models/[!_]*.py", "torchvision": "models/**/[!_]*.py"}

UMBRELLA = Path(__file__).resolve().parents[3] / "tessera.h"
REQUIRED_SHARE = 0.88

# PyTorch's names for what the headers spell differently.
OPERATORS = {
    "+": "add", "-": "sub neg", "*": "mul", "/": "div", "==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt",
    ">=": "ge", "&": "bitwise_and", "|": "bitwise_or", "^": "bitwise_xor", "~": "bitwise_not",
}  # fmt: skip
RENAMED = {"from_vector": "tensor", "solve_triangular": "linalg.solve_triangular", "logit": "special.logit"}
# Other spellings of one call that Tessera has.
STAND_INS = """
float double half bfloat16 long int bool byte type type_as as_tensor asarray scalar_tensor from_numpy new new_tensor
new_zeros new_ones new_full new_empty Tensor FloatTensor LongTensor IntTensor BoolTensor ByteTensor rand_like randn_like
expand_as view_as reshape_as broadcast_to ravel swapaxes swapdims movedim moveaxis mm bmm mv dot concat concatenate clip
clamp_min clamp_max multiply divide true_divide subtract negative greater less greater_equal less_equal not_equal
linalg.norm linalg.vector_norm special.expm1 special.expit ModuleDict ParameterList ParameterDict ZeroPad1d ZeroPad2d
ConstantPad1d ConstantPad2d ReflectionPad1d ReflectionPad2d ReplicationPad1d ReplicationPad2d
"""
# Not computations, or more likely a method of something that is not a tensor.
IGNORED = """
size dim ndimension numel nelement stride tolist numpy cpu cuda detach backward requires_grad register_hook data_ptr
element_size is_contiguous is_floating_point is_complex is_tensor get_device pin_memory record_stream untyped_storage
result_type promote_types values indices index put resize apply map set retain_grad storage Module Parameter Buffer
"""
MODULES = {  # A module and its function are one operation.
    "BatchNorm1d": "batch_norm", "BatchNorm2d": "batch_norm", "BatchNorm3d": "batch_norm", "Upsample": "interpolate",
    "InstanceNorm1d": "instance_norm", "InstanceNorm2d": "instance_norm", "InstanceNorm3d": "instance_norm",
    "CrossEntropyLoss": "cross_entropy", "BCEWithLogitsLoss": "binary_cross_entropy_with_logits",
    "BCELoss": "binary_cross_entropy", "KLDivLoss": "kl_div", "UpsamplingBilinear2d": "interpolate",
}  # fmt: skip
FUNCTIONAL = {name.replace("_", "").lower(): name for name in [*dir(torch.nn.functional), "flatten", "unflatten"]
              if name.islower() and name == name.strip("_")}  # fmt: skip
FUNCTIONS = {*dir(torch._C._VariableFunctions), *torch.functional.__all__, *STAND_INS.split()}
METHODS = {name for name in dir(torch.Tensor) if callable(getattr(torch.Tensor, name))}


def operation(path: str) -> str | None:
    """The operation that a dotted name stands for, if any."""
    space, _, name = path.rpartition(".")
    if name.startswith("_"):
        return None
    name = name.rstrip("_")
    if space == "torch.nn" and name[0].isupper():
        name = MODULES.get(name) or FUNCTIONAL.get(name.lower(), name)
        space = "torch.nn.functional"
    is_initialiser = space in ("torch.nn.init", "initialization") and hasattr(torch.nn.init, name + "_")
    if space == "torch.nn.functional" or is_initialiser:
        return "F.unfold" if name == "unfold" else name  # Tensor.unfold is another operation.
    if space in ("torch.linalg", "torch.fft", "torch.special"):
        return f"{space.removeprefix('torch.')}.{name}"
    if space.startswith("torch.nn.utils") and name not in ("parametrizations", "parametrize", "rnn"):
        return name.removeprefix("remove_").replace("parametrizations", "weight_norm")
    if space.startswith("torch.distributions"):
        return "distributions"
    return name if space == "torch" and name in FUNCTIONS else None


def public_headers(header: Path, found: dict[Path, str]) -> dict[Path, str]:
    """The code of `header` and of all that it includes, without comments and `detail` namespaces."""
    if header not in found:
        text = header.read_text()
        text = re.sub(r"^namespace (\w+::)*detail \{.*?^\}  // namespace (\w+::)*detail$", "", text, flags=re.S | re.M)
        found[header] = re.sub(r"//.*", "", text)
        for included in re.findall(r'#include "(.*)"', text):
            public_headers((header.parent / included).resolve(), found)
    return found


def present_operations() -> set[str]:
    """The functions, Tensor methods, initialisers and modules that the public headers declare, by PyTorch's names."""
    names: set[str | None] = set()
    for header, code in public_headers(UMBRELLA, {}).items():
        path = header.relative_to(UMBRELLA.parent).as_posix()
        if path.startswith("nn/") and not path.startswith("nn/models/"):
            modules = re.findall(r"^(?:class|struct|using) ([A-Z]\w*)\b(?!;)", code, re.M)
            names |= {operation(f"torch.nn.{name}") for name in modules if hasattr(torch.nn, name)}
        if path.startswith(("autograd/ops/", "autograd/tensor.h", "nn/")):
            # Functions start in column 0. Only Tensor's methods are operations.
            indent = " {0,2}" if path == "autograd/tensor.h" else ""
            declaration = rf"^{indent}(?!return)\w[\w:<>, &]*[ &>](\w+|operator\W+?)\("
            for name in re.findall(declaration, code, re.M):
                names |= {
                    name.rstrip("_"),
                    RENAMED.get(name),
                    *OPERATORS.get(name.removeprefix("operator"), "").split(),
                }
                if name == "unfold" and path != "autograd/tensor.h":
                    names.add("F.unfold")
        if re.search(r"^namespace \S*distributions\b", code, re.M):
            names.add("distributions")
    return {name for name in names if name}


class Uses(ast.NodeVisitor):
    def __init__(self, tree: ast.AST) -> None:
        self.found: set[str | None] = set()
        self.imports: dict[str, str] = {}
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                self.imports |= {a.asname or a.name: a.name for a in node.names}
            elif isinstance(node, ast.ImportFrom):
                self.imports |= {a.asname or a.name: ".".join(filter(None, (node.module, a.name))) for a in node.names}
        self.visit(tree)

    def path(self, node: ast.AST) -> str | None:
        if isinstance(node, ast.Attribute):
            return (base := self.path(node.value)) and f"{base}.{node.attr}"
        return self.imports.get(node.id) if isinstance(node, ast.Name) else None

    def visit_Name(self, node: ast.Name | ast.Attribute) -> None:
        path = self.path(node)
        if not path:
            self.generic_visit(node)
        elif path.startswith("torch.") and not isinstance(getattr(torch, path[6:], None), torch.dtype | type):
            self.found.add(operation(path))

    visit_Attribute = visit_Name

    def visit_Call(self, node: ast.Call) -> None:
        function = node.func
        if isinstance(function, ast.Name) and function.id in ("isinstance", "issubclass"):
            return
        if path := self.path(function):
            is_nonzero = path == "torch.where" and len(node.args) + len(node.keywords) == 1
            self.found.add("nonzero" if is_nonzero else operation(path))
        elif isinstance(function, ast.Attribute) and function.attr in METHODS and function.attr[0] != "_":
            owner = ast.unparse(function.value) if isinstance(function.value, ast.Name) else ""
            if owner not in ("self", "cls"):
                self.found.add(function.attr.rstrip("_"))
        self.generic_visit(node)

    def generic_visit(self, node: ast.AST) -> None:
        for name in ("annotation", "returns"):
            if hasattr(node, name):
                setattr(node, name, None)
        super().generic_visit(node)


def main() -> int:
    files = []
    for package, pattern in SOURCES.items():
        spec = importlib.util.find_spec(package)
        if spec is None or spec.origin is None:
            sys.exit(f"{package} is not installed")
        for path in sorted(Path(spec.origin).parent.glob(pattern)):
            if used := {name for name in Uses(ast.parse(path.read_text())).found if name} - set(IGNORED.split()):
                files.append((package, used))
    present, stand_ins = present_operations(), set(STAND_INS.split())
    print("files:", len(files), dict(Counter(package for package, _ in files)))
    counts = Counter(name for _, used in files for name in used)
    print("stand-ins:", ", ".join(f"{name} {count}" for name, count in counts.most_common() if name in stand_ins))

    for title, have in (("With stand-ins", present | stand_ins), ("By name only", present)):
        ranked = sorted(counts.keys() - have, key=lambda name: (-counts[name], name))
        print(f"\n{title}: {len(ranked)} of {len(counts)} operations are missing\n")
        print("| Added | All |", " | ".join(SOURCES), "|\n|---|---|---|---|---|")
        for added in (0, 20, 40, 60):
            cells = []
            for group in (SOURCES, *([package] for package in SOURCES)):
                covered = [used <= have.union(ranked[:added]) for package, used in files if package in group]
                cells.append(f"{sum(covered)} ({sum(covered) / len(covered):.1%})")
            print(f"| {added} |", " | ".join(cells), "|")
        if have != present:
            print("\n| Rank | Operation | Files |", " | ".join(SOURCES), "|\n|---|---|---|---|---|---|")
            for rank, name in enumerate(ranked[:60], 1):
                shares = [str(sum(name in used for package, used in files if package == p)) for p in SOURCES]
                print(f"| {rank} | `{name}` | {counts[name]} |", " | ".join(shares), "|")
            print("\nThe rest:", ", ".join(f"{name} {counts[name]}" for name in ranked[60:]))
    share = sum(used <= present | stand_ins for _, used in files) / len(files)
    print(f"\nWith stand-ins, Tessera has every operation of {share:.1%} of the files")
    return 0 if share >= REQUIRED_SHARE else 1


if __name__ == "__main__":
    sys.exit(main())
