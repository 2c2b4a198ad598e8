"""Loading a user's own rules, passes and targets."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from ..codegen import Backend
from ..errors import PACKAGE, InputError, NpuoptError, describe_failure
from ..irgraph.query import Declined
from ..passes.catalog import PASSES
from ..rewrite.constraint import Limit
from ..rewrite.rule import Pass, Rule
from ..rewrite.target import Target
from ..targets import BUILT_IN
from ..tasks import UserTask
from .options import PathLike

_KINDS = (Rule, Pass, Target, Backend, UserTask)


@dataclass
class Extensions:
    """What users added."""

    passes: list[Pass] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    backends: list[Backend] = field(default_factory=list)
    tasks: list[UserTask] = field(default_factory=list)


def load_extensions(plugins: Iterable[PathLike], given: Iterable[Rule | Pass] = ()) -> Extensions:
    """Each rule, pass, target, backend and task that plugins define. A lone rule is a pass."""
    items: list[object] = list(given)
    for plugin in plugins:
        found = [x for x in vars(_import(str(plugin))).values() if isinstance(x, _KINDS)]
        if not found:
            raise InputError(
                f"The plugin {plugin} defines no rule, pass, target or task. Decorate a function"
                " with @npuopt.rule or @npuopt.task(), or assign a Target to a top-level name."
            )
        items += found
    passes = [item for item in items if isinstance(item, Pass) and item not in PASSES]
    for item in items:
        if isinstance(item, Rule) and not any(item in each.rules for each in (*PASSES, *passes)):
            passes.append(Pass(item.name, item.summary, [item]))
    targets = [item for item in items if isinstance(item, Target) and item not in BUILT_IN]
    targets = [replace(x, limits=tuple(map(_guarded, x.limits))) for x in targets]
    backends = [item for item in items if isinstance(item, Backend)]
    return Extensions(passes, targets, backends, [x for x in items if isinstance(x, UserTask)])


def _guarded(limit: Limit) -> Limit:
    """The limit, with a fault in the user's own constraint reported in one message."""
    test = limit.constraint.test
    if test.__module__.startswith(PACKAGE):
        return limit

    def guarded(*arguments: Any) -> str | None:
        try:
            return test(*arguments)
        except (Declined, NpuoptError):
            raise
        except Exception as error:
            cause = describe_failure(error)
            raise InputError(f"The constraint {limit.name} failed: {cause}. Fix it.") from None

    return replace(limit, constraint=replace(limit.constraint, test=guarded))


def _import(plugin: str) -> ModuleType:
    path = Path(plugin)
    is_file = path.suffix == ".py" or path.is_file()
    if is_file and not path.is_file():
        raise InputError(f"The plugin {plugin} does not exist. Check the path.")
    folder = str(path.resolve().parent if is_file else Path.cwd())
    # A module is looked for in the working directory first, as `python -m` would.
    sys.path.insert(len(sys.path) if is_file else 0, folder)
    try:
        if not is_file:
            return importlib.import_module(plugin)
        # Under a name of its own, so that a user's `targets.py` or `json.py` hides nothing.
        spec = importlib.util.spec_from_file_location(f"npuopt_plugin_{path.stem}", path)
        if spec is None or spec.loader is None:
            raise ImportError("it is not a Python file")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    except (
        Exception,
        SystemExit,
    ) as error:  # The plugin is the user's code, and can raise anything.
        raise InputError(
            f"The plugin {plugin} did not load: {describe_failure(error)}. Fix it."
        ) from None
    finally:
        sys.path.remove(folder)
