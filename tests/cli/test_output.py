"""The help, the closing verdict, and the lines of a piped run."""

import re
import time

import onnx
import pytest
from misfit_models import boxes_and_scores

from npuopt.cli import console
from npuopt.cli.flags import ROWS
from npuopt.cli.main import main


def help_of(flag, capsys):
    with pytest.raises(SystemExit):
        main([flag])
    return capsys.readouterr().out


def explained(text):
    return set(re.findall(r"^  (?:-\w.*?, )?(--[\w-]+)", text, re.M)) - {"--help", "--help-all"}


def test_the_help_explains_ten_flags_and_names_the_rest(capsys):
    short, every = help_of("--help", capsys), help_of("--help-all", capsys)
    flags = {row.flag for row in ROWS}

    assert len(explained(short.split("other commands")[0])) == 10
    assert flags <= set(re.findall(r"--[\w-]+", short))
    assert flags <= explained(every) and "exit codes:" in every


def test_a_run_ends_with_its_verdict_and_shows_the_passes_on_request(cli):
    onnx.save(boxes_and_scores(), "m.onnx")

    short, long = (cli(f"m.onnx -t rk1808 {flag}")[1] for flag in ("", "-v"))

    starts = [line.split()[0] for line in short.splitlines()[-5:]]
    assert starts == ["Verdict:", "Wrote", "Accuracy:", "Time:", "Next:"]
    assert "worst error" in long and "worst error" not in short


def test_a_piped_run_names_its_steps_once_it_has_lasted(capsys, monkeypatch):
    with console.watching() as progress:
        progress("Quick", None)
    assert capsys.readouterr().err == ""

    monkeypatch.setattr(console, "_QUIET_SECONDS", 0.2)
    with console.watching() as progress:
        progress("Long", None)
        deadline = time.monotonic() + 30
        while not (said := capsys.readouterr().err) and time.monotonic() < deadline:
            time.sleep(0.05)
        for fraction in (0, 0.5):
            progress("Next", fraction)
    assert re.fullmatch(r"\[ +\d+ s\] Long\s*\[ +\d+ s\] Next\n", said + capsys.readouterr().err)
