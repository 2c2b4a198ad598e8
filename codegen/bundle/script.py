"""run.py: the Python runner's sources joined into one file, which Python 3.6 can run."""

from __future__ import annotations

import ast
from pathlib import Path

from ...frontend import log_mel, pixels
from ...tasks import decoder_source
from ..backend import Backend

_MODULES = ("sessions", "answers", "model", "pool", "self_test", "benchmark", "command")
_HEAD = '''"""Runs the model in this folder. It needs numpy, and nothing of npuopt, which wrote it.

    python run.py --self-test      compare this board with the simulator
    python run.py picture.jpg      print the model's answers

In a program: `with run.Model() as model: answers = model.answers("picture.jpg")`.
'''
_TRANSCRIBER_HEAD = '''"""Transcribes speech. It needs numpy, and nothing of npuopt, which wrote it.

    python run.py --self-test      compare this board with the simulator
    python run.py speech.wav       print the text

In a program: `with run.Transcriber() as whisper: text = whisper.transcribe("speech.wav")["text"]`.
'''


def _with_quoted_annotations(text: str) -> str:
    """Python 3.6 evaluates annotations, and has no future import to stop that."""
    lines = text.encode().splitlines(keepends=True)
    found = (
        getattr(x, key, None)
        for x in ast.walk(ast.parse(text))
        for key in ("annotation", "returns")
    )
    for node in sorted(filter(None, found), key=lambda x: (x.lineno, x.col_offset), reverse=True):
        first, last = node.lineno - 1, node.end_lineno - 1
        before, after = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
        lines[first : last + 1] = [before + repr(ast.unparse(node)).encode() + after]
    return b"".join(lines).decode()


def runner_text(backend: Backend, *, transcribes: bool = False) -> str:
    """The sources and the decoders, without their imports of each other."""
    own = [Path(__file__).with_name(f"{name}.py") for name in _MODULES]
    head, main = _HEAD, "main"
    if transcribes:
        own += [Path(log_mel.__file__), Path(__file__).with_name("transcriber.py")]
        head, main = _TRANSCRIBER_HEAD, "transcriber_main"
    imports: dict[str, None] = {}
    bodies, about = [decoder_source().strip()], ""
    for path in (Path(pixels.__file__), *own, backend.folder / "runtime.py"):
        text = _with_quoted_annotations(path.read_text(encoding="utf-8"))
        tree = ast.parse(text)
        heads = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        imports |= dict.fromkeys(ast.unparse(x) for x in heads if _is_from_outside(x))
        bodies.append("\n".join(text.splitlines()[heads[-1].end_lineno :]).strip())
        about = str(ast.get_docstring(tree)).partition("\n\n")[2]
    ending = f'if __name__ == "__main__":\n    {main}()\n'
    return "\n\n\n".join([f'{head}{about}\n"""\n\n' + "\n".join(imports), *bodies, ending])


def _is_from_outside(node: ast.Import | ast.ImportFrom) -> bool:
    if isinstance(node, ast.Import):
        return True
    return not node.level and str(node.module).partition(".")[0] not in ("__future__", "npuopt")
