"""Only the code that ran is quoted, and only the user's is blamed."""

import runpy

import pytest

from support import failure_of, python, run_watched, text_of, write_script

SOURCE = """import torch
def train():
    torch.log(torch.ones(2, requires_grad=True) * 0).sum().backward()
"""


@pytest.mark.parametrize(
    ("edited", "is_quoted"),
    [
        (SOURCE + "later = 1\n", True),
        ("import math\n" + SOURCE, False),
        (SOURCE.replace("log", "exp"), False),
        (SOURCE.replace("* 0", "* 1"), False),
        (SOURCE.replace("def", "dfe"), False),
    ],
)
def test_an_edited_line_is_not_quoted(tmp_path, edited, is_quoted):
    path = write_script(tmp_path, SOURCE)
    train = runpy.run_path(str(path))["train"]
    path.write_text(edited)
    report = failure_of(train)
    assert report["blame"]["line"] == 3 and (report["blame"]["source"] is not None) == is_quoted
    assert ("its file has changed" in text_of(report)) != is_quoted


def test_a_long_line_is_cut_around_the_carets(tmp_path):
    long_line = SOURCE.replace("    torch.log", "    é = " + "1 + " * 500 + "1; torch.log")
    rows = text_of(failure_of(runpy.run_path(str(write_script(tmp_path, long_line)))["train"]))
    quoted, carets = next(
        p for p in zip(rows.splitlines(), rows.splitlines()[1:], strict=False) if "^^" in p[1]
    )
    assert len(quoted) < 200 and quoted[carets.index("^") :].startswith("torch.log(")


def test_the_users_files_may_lie_under_inductors_cache(tmp_path):
    (tmp_path / "project").mkdir()
    script = write_script(tmp_path / "project", SOURCE + "train()")
    report = run_watched(script, env={"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)})[1]
    assert report["blame"]["line"] == 3


def test_a_module_keeps_its_name_after_a_freeze():
    source = """
import gc, torch, torchblame
def main():
    model = torch.nn.ModuleDict({"encoder": torch.nn.Sequential(torch.nn.Linear(2, 2))})
    gc.freeze()
    try:
        with torchblame.step():
            model["encoder"](torch.ones(3))
    except RuntimeError as error:
        print(torchblame.report_of(error).to_dict()["blame"]["module"])
main()
"""
    assert python("-c", source).stdout == "encoder.0\n"
