"""Refusing `.pt2` files that would run code.

`torch.export.load` unpickles payloads, evaluates size formulas, imports the modules that containers name,
and pastes names into generated Python. So a file is opened only if all it holds is known to be plain.
"""

import ast
import io
import json
import re
from typing import IO, Any

import torch

from netslim.errors import NetslimError

_MEMBERS = re.compile(
    r"archive_format|archive_version|byteorder|\.data/\w+|extra/[^/]+|models/model\.json"
    r"|data/sample_inputs/model\.pt|data/weights/(weight_\d+|model_weights_config\.json)"
    r"|data/constants/(tensor_\d+|model_constants_config\.json)"
)
_OPERATORS = re.compile(
    r"torch\.ops\.(aten\.(?!from_file|save|_print)\w+\.\w+|torchvision\.\w+\.\w+"
    r"|higher_order\.(cond|while_loop|scan|map_impl|wrap_with_autocast|wrap_with_set_grad_enabled))"
    r"|_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|pos|neg|eq|ne|le|ge|lt|gt|and_|or_|lshift|rshift)"
    r"|torch\.(sym_\w+|_sym_sqrt)|math\.(floor|ceil|trunc)"
)
_FORMULA_PARTS = {
    *("Symbol", "Integer", "Float", "Rational", "Add", "Mul", "Pow", "Max", "Min", "Abs", "floor", "ceiling"),
    *("Equality", "Unequality", "LessThan", "StrictLessThan", "GreaterThan", "StrictGreaterThan"),
    *("And", "Or", "Not", "true", "false", "Piecewise", "ExprCondPair", "Where", "Identity"),
    *("FloorDiv", "CeilDiv", "CleanDiv", "Mod", "PythonMod", "ModularIndexing", "PowByNatural", "FloatPow"),
    *("ToFloat", "TruncToInt", "TruncToFloat", "FloorToInt", "CeilToInt", "RoundToInt", "RoundDecimal"),
    *("IntTrueDiv", "FloatTrueDiv", "OpaqueUnaryFn_sqrt", "OpaqueUnaryFn_log2"),
}
_CONTAINERS = {None, "builtins.tuple", "builtins.list", "builtins.dict", "collections.OrderedDict"}
_NAME = re.compile(r"[\w.+\-@ /]*")
# Text that torch only stores or quotes. We check the guards ourselves, and torch never runs them on loading.
_INERT = {"metadata", "guards_code", "as_string", "as_strings", "range_constraints"}


def refuse_code(file: IO[bytes], name: str) -> None:
    """Raise a `NetslimError` unless `torch.export.load` can open the archive without running its content."""
    from torch.export.pt2_archive._package import PT2ArchiveReader

    def refuse(what: str) -> NetslimError:
        return NetslimError(
            f"{name} holds {what}, which could run code when opened. Export the model again with "
            "netslim.export, or with torch.export.save from plain tensors and containers."
        )

    archive = PT2ArchiveReader(file)  # torch's own reader, so that we see what the loader will see
    for member in archive.get_file_names():
        if not _MEMBERS.fullmatch(member):
            raise refuse(f"the pickled or compiled payload {member[:80]!r}")
        is_schema = member.endswith(".json") and not member.startswith("extra/")
        if is_schema and (suspect := _suspect(json.loads(archive.read_bytes(member)), "")):
            raise refuse(suspect)
    if sample := archive.read_bytes("data/sample_inputs/model.pt"):
        try:
            torch.load(io.BytesIO(sample), weights_only=True)
        except Exception as error:
            raise refuse("pickled objects among its sample inputs") from error


def _suspect(value: Any, key: str) -> str | None:
    """What is unsafe in this JSON value, if anything."""
    if key in _INERT:
        return None
    if key == "use_pickle" and value:
        return "a pickled tensor"
    if isinstance(value, dict):
        # In the weights' table the keys are the user's names, not the schema's.
        items = [(item, "" if key == "config" else name) for name, item in value.items()]
        items += [(name, "") for name in value]
    elif isinstance(value, list):
        items = [(item, key) for item in value]
    else:
        return (
            f"the {key or 'name'} {value[:80]!r}"
            if isinstance(value, str) and not _safe(value, key)
            else None
        )
    return next(filter(None, (_suspect(*item) for item in items)), None)


def _safe(text: str, key: str) -> bool:
    if key == "expr_str":
        return _plain_formula(ast.parse(text, mode="eval").body)
    if key in ("in_spec", "out_spec"):
        return not text or _plain_containers(json.loads(text)[1])
    if key == "path_name":
        return bool(re.fullmatch(r"(weight|tensor)_\d+", text))
    return bool((_OPERATORS if key in ("target", "as_operator") else _NAME).fullmatch(text))


def _plain_formula(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name("Symbol" | "Float"), [ast.Constant(str(text))], keywords):
            plain = re.fullmatch(r"[a-z]+\d+|[\d.e+-]+", text)
            return bool(plain) and all(_plain_formula(keyword.value) for keyword in keywords)
        case ast.Call(function, args, []):
            return all(map(_plain_formula, (function, *args)))
        case ast.UnaryOp(ast.USub(), operand):
            return _plain_formula(operand)
        case ast.Name(name):
            return name in _FORMULA_PARTS
    return isinstance(node, ast.Constant) and isinstance(node.value, int | float)


def _plain_containers(spec: dict[str, Any]) -> bool:
    keys = json.loads(spec["context"] or "null") or []
    plain = spec["type"] in _CONTAINERS and all(isinstance(key, int) or _NAME.fullmatch(key) for key in keys)
    return plain and all(map(_plain_containers, spec["children_spec"]))
