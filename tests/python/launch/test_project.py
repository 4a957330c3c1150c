"""``[tool.torchblame]`` in ``pyproject.toml``, and slips in ``TORCHBLAME_OPTIONS``."""

import json
from pathlib import Path

import pytest

from support import python, write_script
from support.runs import TRAINING, WAYS, launch, run_job
from torchblame._launch.flags import flags_in_variable
from torchblame._launch.project import find_project


def settings_for(script=""):
    return find_project(script, Path.cwd())


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(table, folder="."):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "pyproject.toml").write_text(f"[tool.torchblame]\n{table}\n")

    return write


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--on-anomaly", "raise"], 1)])
def test_it_sets_options_and_flags_outrank_it(flags, status, way, project, tmp_path):
    project('on-anomaly = "warn"\nreport = "report.json"')
    job = run_job(tmp_path, TRAINING, "train(6)", way=way, flags=flags, report=())
    assert (job.status, job.events) == (status, [("alarm" if status else "warning", "blame")])


def test_every_flag_has_its_key(project, tmp_path):
    project("""
        report = "out/report.json"
        no-check-nan = true
        on-anomaly = "warn"
        max-skips = 3
        scan = "at_backward"
        on-finding = "raise"
        ignore = ["flat-op", "broadcast"]
        native-frames = false
        verbose = true
    """)  # fmt: skip
    assert settings_for()[1] == {
        "report": str(tmp_path / "out/report.json"),
        "check_nan": False,
        "on_anomaly": "warn",
        "max_skips": 3,
        "scan": "at_backward",
        "on_finding": "raise",
        "ignore": ["flat-op", "broadcast"],
        "native_frames": False,
        "verbose": True,
    }


def test_the_nearest_file_that_has_the_table_counts(project, tmp_path, monkeypatch):
    project("max-skips = 1")
    project("max-skips = 2", "team")
    (tmp_path / "team/inner/deep").mkdir(parents=True)
    (tmp_path / "team/inner/pyproject.toml").write_text('[project]\ndependencies = ["torchblame"]')
    script = write_script(tmp_path, "", "team/inner/deep/train.py")
    assert (settings_for(str(script))[1]["max_skips"], settings_for()[1]["max_skips"]) == (2, 1)
    monkeypatch.chdir(script.parent)
    assert settings_for("-c")[1]["max_skips"] == 2


def test_a_file_that_windows_has_saved_gives_the_same(project, tmp_path):
    text = "# é\n[tool.torchblame]\nmax-skips = 4\n"
    (tmp_path / "pyproject.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert settings_for()[1]["max_skips"] == 4


@pytest.mark.parametrize(
    ("slip", "named"),
    [
        (
            'on_anomaly = "warn"',
            "'on_anomaly' is no key of [tool.torchblame]; the keys are report,",
        ),
        ('scan = "never"', "'never'"),
        ('verbose = "yes"', "verbose must be true or false"),
        ("report = 3", "report cannot be 3"),
        ('ignore = ["flatop"]', "'flatop' is not the code of a finding"),
        ('per-file-ignores = ["x"]', "must be a table"),
        ('per-package-ignores.timm = ["flatop"]', "timm: 'flatop' is not the code"),
    ],
)
def test_a_slip_is_named_and_costs_only_its_key(slip, named, project, capsys):
    project(f"{slip}\nmax-skips = 3")
    assert settings_for()[1] == {"max_skips": 3, "ignore": []}
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line and "pyproject.toml" in line


def test_a_file_that_is_no_toml_leaves_the_job_watched(project, tmp_path):
    project("on-anomaly = warn")
    job = run_job(tmp_path, TRAINING, "train()")
    assert job.blamed == "blame" and "line 2" in job.stderr.splitlines()[0]


@pytest.mark.parametrize(
    ("pattern", "is_silenced"),
    [
        *((each, True) for each in ("old/**", "old", "old/*.py", "./old/", "fit.py", "**/fit.py")),
        *((each, False) for each in ("new/**", "ol", "other.py")),
    ],
)
def test_a_pattern_silences_a_code_for_its_files(pattern, is_silenced, project, tmp_path):
    project(f'per-file-ignores = {{"{pattern}" = ["broadcast"]}}')
    silences, file = settings_for()[0].silences, str(tmp_path / "old/fit.py")
    assert silences("broadcast", file) == is_silenced and not silences("flat-op", file)


@pytest.mark.parametrize(
    ("table", "found"),
    [
        ("", ["library/losses.py", "train.py"]),
        ('per-package-ignores.library = ["broadcast"]', ["train.py"]),
        ('per-file-ignores."train.py" = ["broadcast"]', ["library/losses.py"]),
    ],
)
def test_a_finding_is_silenced_for_a_package_or_a_path(table, found, project, tmp_path):
    project(f'report = "report.json"\n{table}')
    (tmp_path / "library").mkdir()
    write_script(tmp_path, "def loss(a, b): return (a - b).square().mean()", "library/losses.py")
    script = write_script(tmp_path, """
        import torch
        from library.losses import loss
        layer, data, targets = torch.nn.Linear(2, 1), torch.ones(4, 2), torch.ones(4)
        loss(layer(data), targets).backward()
        (layer(data) - targets).abs().mean().backward()
    """)  # fmt: skip
    assert python(*launch("command", [], script)[0], cwd=tmp_path / "library").returncode == 0
    log = map(json.loads, (tmp_path / "report.jsonl").read_text().splitlines())
    assert [each["blame"]["file"] for each in log] == [str(tmp_path / name) for name in found]


@pytest.mark.parametrize(
    ("slip", "named"),
    [
        ("--on-anomly warn", "--on-anomly is no flag of a run; the flags are --report"),
        ("--max-skips many", "--max-skips"),
        ("--max-skips", "expected one argument"),
        ("--ignore flatop", "'flatop'"),
        ("--help", "--help"),
        ("--report 'open", "No closing quotation"),
        ("train.py", "train.py belongs to no flag"),
    ],
)
def test_a_slip_in_the_variable_costs_only_its_flag(slip, named, capsys):
    flags = flags_in_variable(f"--scan every_op {slip} --on-finding=off")
    assert flags == {"scan": "every_op", "on_finding": "off", "ignore": []}
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line


@pytest.mark.parametrize("slip", ["--ignore=flatop", "--report=.", "--report=train.py"])
def test_the_job_and_its_children_are_watched_after_a_slip(slip, tmp_path):
    child = "import subprocess\n"
    child += "train() if sys.argv[1:] else subprocess.run([sys.executable, __file__, 'child'])"
    job = run_job(tmp_path, TRAINING, child, way="environment", flags=[slip], report=())
    assert job.times_shown == 1 and job.stderr.count("the job is watched without that") == 1
