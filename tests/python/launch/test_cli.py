"""The command line, and stored reports."""

import json
import os
import pty
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import torchblame
from support import mark_at, python, run_watched, write_script
from torchblame import Report

FAULTY = """
import torch
w = torch.zeros(2, requires_grad=True)
root = w.sqrt()  # <- blame
root.sum().backward()
"""
STORED = Path(__file__).with_name("report_v1.json")


def command(*arguments, **options):
    return python("-m", "torchblame", *arguments, **options)


def assert_refused(done, cause):
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    assert cause in done.stderr


def test_an_alarm_exits_1_with_this_whole_report(tmp_path):
    script = write_script(tmp_path, FAULTY)
    done, report = run_watched(script)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == f"torchblame.AnomalyError: {Report.from_dict(report)}\n"
    released = json.loads(STORED.read_text().replace("/project/train.py", str(script)))
    for field in ("message", "blame"):
        assert report[field] == released[field]
    assert report["facts"][0] == "in the backward pass, SqrtBackward0 ran div on:"
    assert report["help"] == released["help"][:1]  # The command line needs no advice on skips.


@pytest.mark.parametrize("target", [["show.py"], ["-m", "show"], ["package"]])
def test_the_program_sees_what_python_would_give_it(tmp_path, target):
    source = """
    import atexit, os, pickle, sys
    class Own: pass
    atexit.register(lambda: print(len(pickle.dumps(Own()))))
    print(sys.argv, __name__, "torch" in sys.modules)
    print(os.path.abspath(__file__), os.path.abspath(sys.path[0]))
    sys.exit(7)
    """
    write_script(tmp_path, source, "show.py")
    (tmp_path / "package").mkdir()
    write_script(tmp_path, source, "package/__main__.py")
    (tmp_path / "report.json").write_text("stale")
    arguments = [*target, "--help", "--", "-m", "--report"]
    done, plain = (
        command("--report", "report.json", *arguments, cwd=tmp_path),
        python(*arguments, cwd=tmp_path),
    )
    assert (done.returncode, done.stdout, done.stderr) == (7, plain.stdout, "")
    assert not (tmp_path / "report.json").exists()


def test_an_exception_has_pythons_own_traceback_and_then_one_report(tmp_path):
    script = write_script(
        tmp_path, "import os, torch\nos.chdir('/')\ntorch.ones(2).view(3)  # <- blame"
    )
    done, report = run_watched(script)
    assert done.stderr == f"{python(script).stderr}\ntorchblame: {Report.from_dict(report)}\n"
    assert mark_at(report["blame"]) == "blame"


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--on-anomaly", "warn"], "AnomalyWarning"),
        (["--max-skips", "1"], "Tolerated"),
        (["--no-check-nan"], ""),
    ],
)
def test_flags_that_let_the_run_go_on(tmp_path, flags, says):
    done, report = run_watched(write_script(tmp_path, FAULTY), launcher=flags)
    assert (done.returncode, report) == (0, None)
    assert says in done.stderr if says else done.stderr == ""


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["gone\x1b.py"], r"cannot open gone\x1b.py: No such file"),
        (["--report", "no/folder.json", "train.py"], "cannot write the report to no/folder.json"),
        (["--report", ".", "train.py"], "not a regular file"),
        (["--report", "train.py", "train.py"], "would replace a program"),
        (["--rep", "x", "train.py"], "--rep"),
        (["--max-skips", "many", "train.py"], "expected 0 or more"),
        ([], "no script"),
        (["report.json"], "use --show report.json"),
    ],
)
def test_bad_input_gets_one_line_before_the_program_starts(tmp_path, arguments, cause):
    write_script(tmp_path, "print('started')")
    assert_refused(command(*arguments, cwd=tmp_path), cause)


def test_help_and_version_from_the_installed_script():
    script = Path(sysconfig.get_path("scripts"), "torchblame")
    assert python(script, "--version").stdout == f"torchblame {torchblame.__version__}\n"
    assert "--report FILE" in python(script, "--help").stdout


@pytest.mark.parametrize("encoding", ["latin-1", "utf-8-sig"])
def test_source_is_shown_as_it_was_written(tmp_path, encoding):
    coding = "# coding: latin-1" if encoding == "latin-1" else "#"
    lines = [coding, "import torch", "if True:", "\té = 'é\x1b[2J';\ttorch.ones(2).view(3)"]
    (tmp_path / "train.py").write_bytes("\r\n".join(lines).encode(encoding))
    done, _ = run_watched(tmp_path / "train.py")
    assert (
        "  4 | é = 'é\\x1b[2J';    torch.ones(2).view(3)\n"
        "    |                    ^^^^^^^^^^^^^^^^^^^^^ the input has" in done.stderr
    )


def test_source_that_is_gone_leaves_file_and_line(tmp_path):
    done, _ = run_watched(write_script(tmp_path, "import os; os.remove(__file__)" + FAULTY))
    assert "\n  train.py:4\n" in done.stderr


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_colour_only_on_a_terminal_that_wants_it(no_color, coloured):
    ours, theirs = pty.openpty()
    env = {**os.environ, "NO_COLOR": no_color, "TERM": "xterm"}
    subprocess.run(
        [sys.executable, "-m", "torchblame", "--show", STORED], stdout=theirs, env=env, check=True
    )
    assert (b"\x1b[" in os.read(ours, 65536)) == coloured


def test_native_frames_continue_the_traceback(tmp_path):
    script = write_script(tmp_path, "import torch\ntorch.ones(2, 3) @ torch.ones(2, 3)")
    traceback = run_watched(script, launcher=["--native-frames"])[0].stderr.partition(
        "RuntimeError"
    )[0]
    assert (
        traceback.index("train.py")
        < traceback.index("at::native::matmul")
        < traceback.index("ATen/native/LinearAlgebra")
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_stored_report_opens_the_same_after_an_editor_saved_it(tmp_path, encoding):
    (tmp_path / "saved.json").write_text(STORED.read_text(), encoding=encoding, newline="\r\n")
    assert (
        command("--show", tmp_path / "saved.json").stdout
        == f"{Report.from_dict(json.loads(STORED.read_text()))}\n"
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: STORED.read_text()[:90], "cut short"),
        (lambda: "[" * 100_000, "not valid JSON"),
        (lambda: "[1]", "not a torchblame report"),
        (lambda: '{"version": 2}', "version 2"),
        (
            lambda: STORED.read_text().replace('"line": 3', '"line": "3"'),
            "blame.line must be an integer",
        ),
        (lambda: " " * 5_000_000, "larger than 4 MiB"),
    ],
)
def test_a_bad_stored_report_gets_one_line(tmp_path, content, cause):
    (tmp_path / "bad.json").write_text(content())
    assert_refused(command("--show", tmp_path / "bad.json"), cause)


def test_a_report_needs_only_the_fixed_fields_keeps_unknown_ones_and_stays_text():
    data = {
        "version": 1,
        "kind": "new",
        "message": "a\x1b]0;{}%n\ud800",
        "blame": {"file": "/a\n.py", "line": 2},
        "later": [1],
    }
    assert Report.from_dict(data).to_dict() == data
    assert str(Report.from_dict(data)) == "a\\x1b]0;{}%n\\ud800\n\n  /a\\n.py:2"


def test_a_report_has_its_main_fields_as_attributes():
    data = json.loads(STORED.read_text())
    report = Report.from_dict(data)
    assert (report.kind, report.code, report.message) == ("non_finite", None, data["message"])
    assert report.blame == data["blame"] and report.blame.line == report.blame["line"] == 3
    report.blame["stack"].clear()
    assert report.to_dict() == data and not hasattr(report.blame, "colour")
    assert Report.from_dict(data | {"kind": "finding", "code": "flat-op"}).code == "flat-op"


def test_lint_lines_for_a_run_and_a_stored_report(tmp_path):
    done, _ = run_watched(
        write_script(tmp_path, "print('noise')" + FAULTY), launcher=["--format", "lint"]
    )
    assert done.returncode == 0
    assert done.stdout == command("--show", tmp_path / "report.json", "--format", "lint").stdout
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(each["line"], each["char"], each["severity"]) for each in lines] == [
        (4, 8, "error"),
        (5, None, "advice"),
    ]


def test_ctrl_c_shows_what_python_shows(tmp_path):
    script = write_script(tmp_path, """
        import signal, torch
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for _ in torch.utils.data.DataLoader([signal.SIGINT], None, collate_fn=signal.raise_signal):
            pass
    """)  # fmt: skip
    (done, report), plain = run_watched(script), python(script)
    assert (done.returncode, done.stderr, report) == (plain.returncode, plain.stderr, None)
    assert plain.stderr.endswith("KeyboardInterrupt\n")


def test_the_scan_flag_reaches_the_scope(tmp_path):
    script = write_script(
        tmp_path,
        """
        import torch
        from torchblame._patches.scope import current_options
        print(current_options().scan)
        """,
    )
    assert run_watched(script, launcher=["--scan", "at_backward"])[0].stdout == "at_backward\n"
    refused = run_watched(script, launcher=["--scan", "never"])[0]
    assert refused.returncode == 2 and "at_backward" in refused.stderr
