"""Finding and importing the user's model code, for --source and --factory."""

from __future__ import annotations

import ast
import importlib
import re
import sys
import types
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import InputError


@dataclass(frozen=True)
class Factory:
    module: str
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def parse_factory(text: str) -> Factory:
    """Read MODULE:CALLABLE or FILE.py:CALLABLE, with literal arguments in brackets if any."""
    if match := re.fullmatch(r"([^(]+):([\w.]+)(\(.*\))?", text.strip(), re.DOTALL):
        with suppress(SyntaxError, ValueError, TypeError):
            call = ast.parse(f"f{match[3] or '()'}", mode="eval").body
            if isinstance(call, ast.Call) and isinstance(call.func, ast.Name):
                args = tuple(ast.literal_eval(arg) for arg in call.args)
                kwargs = {str(word.arg): ast.literal_eval(word.value) for word in call.keywords}
                return Factory(match[1], match[2], args, kwargs)
    raise InputError(
        f"Cannot read --factory {text!r}. Write MODULE:CALLABLE, as in model:Net or "
        "'torchvision.models:resnet18(num_classes=10)'. Arguments must be plain values."
    )


def scripts_defining(source: Path, name: str) -> list[Path]:
    """The Python files at `source` that define a class or function at their top level."""
    pattern = re.compile(rf"^(class|def)\s+{re.escape(name)}\b".encode(), re.MULTILINE)
    found = []
    for file in [source] if source.is_file() else sorted(source.glob("*.py")):
        with suppress(OSError):
            if file.is_file() and pattern.search(file.read_bytes()):
                found.append(file)
    return found


def defines(folder: Path, qualified: str) -> bool:
    """Whether the module of a pickled class seems to be in `folder`."""
    module, _, name = qualified.rpartition(".")
    if module == "__main__":
        return bool(scripts_defining(folder, name))
    path = folder.joinpath(*module.split("."))
    with suppress(OSError):
        return path.with_suffix(".py").is_file() or (path / "__init__.py").is_file()
    return False


def _only_defines(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Import | ast.ImportFrom | ast.ClassDef | ast.FunctionDef):
        return True
    if isinstance(statement, ast.Try):
        return all(map(_only_defines, statement.body))
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return False
    calls = [ast.unparse(node.func) for node in ast.walk(statement) if isinstance(node, ast.Call)]
    cheap = r"torch\.(device|tensor|cuda\.is_available)|len|int|float|dict|list|tuple|range"
    return all(re.fullmatch(cheap, call) for call in calls)


def definitions(script: Path) -> types.ModuleType:
    """Run a script's imports, constants, classes and functions, but not its training loop."""
    name = f"npuopt_script_{script.stem}"
    if getattr(sys.modules.get(name), "__file__", None) == str(script):
        return sys.modules[name]
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(script)
    for statement in filter(_only_defines, ast.parse(script.read_bytes(), str(script)).body):
        # What only training needs, such as a plotting library, may be absent.
        with suppress(ImportError, NameError):
            exec(compile(ast.Module([statement], []), str(script), "exec"), vars(module))
    return module


def build(factory: Factory, source: Path) -> Any:
    """Import the factory and call it."""
    if factory.module.endswith(".py"):
        file = next(
            (f for f in (source / factory.module, Path(factory.module)) if f.is_file()), None
        )
        if file is None:
            raise InputError(f"--factory names {factory.module}, which does not exist. Check it.")
        sys.path.insert(0, str(file.resolve().parent))
        target: Any = importlib.import_module(file.stem)
    else:
        target = importlib.import_module(factory.module)
    for part in factory.name.split("."):
        target = getattr(target, part)
    is_built = hasattr(target, "state_dict") and not isinstance(target, type)
    return target if is_built else target(*factory.args, **factory.kwargs)
