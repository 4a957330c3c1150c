"""Only a setting that names torchblame hides its findings and warnings."""

import pytest

from support.runs import TRAINING, run_job

IMPORTS = "import logging, logging.config, sys, warnings\nimport torch, torchblame\n"
FINDING = """
errors = torch.nn.Linear(2, 1)(torch.ones(4, 2)) - torch.ones(4)  # <- blame
errors.square().mean().backward()
"""
OURS = "logging.getLogger('torchblame')"
DICT_CONFIG = "logging.config.dictConfig({'version': 1})"
LOGGING = {
    DICT_CONFIG: 1,
    f"{OURS}.setLevel('INFO'); {DICT_CONFIG}": 1,
    f"{OURS}; {DICT_CONFIG}": 1,
    "logging.basicConfig()": 1,
    "logging.basicConfig(level='ERROR')": 1,
    "logging.basicConfig(stream=sys.stdout)": 1,
    "logging.disable()": 1,
    f"{OURS}.setLevel('ERROR')": 0,
    f"{OURS}.disabled = True": 0,
    f"{OURS}.addHandler(logging.NullHandler())": 0,
    "logging.config.dictConfig({'version': 1, 'loggers': {'torchblame': {'level': 'ERROR'}}})": 0,
}


@pytest.mark.parametrize("setting", LOGGING)
def test_a_finding_under_a_setting_of_logging(setting, tmp_path):
    job = run_job(tmp_path, IMPORTS, setting, FINDING)
    assert (job.status, job.times_shown) == (0, LOGGING[setting]), job.stderr
    assert job.events == [("finding", "blame")]


def test_the_programs_own_log_file_gets_it_too(tmp_path):
    job = run_job(tmp_path, IMPORTS, "logging.basicConfig(filename='own.log')", FINDING)
    assert job.times_shown == 1 and "[broadcast]" in (tmp_path / "own.log").read_text()


WARNINGS = {
    "pass": 1,
    "warnings.filterwarnings('ignore')": 1,
    "warnings.simplefilter('ignore', RuntimeWarning)": 1,
    "warnings.showwarning = lambda *_, **__: None": 1,
    "logging.captureWarnings(True); logging.basicConfig()": 1,
    "warnings.simplefilter('ignore', torchblame.AnomalyWarning)": 0,
}


@pytest.mark.parametrize("setting", WARNINGS)
def test_a_warning_under_a_filter(setting, tmp_path):
    job = run_job(tmp_path, IMPORTS, setting, TRAINING, "train(6)", flags=["--on-anomaly", "warn"])
    assert (job.status, job.times_shown) == (0, WARNINGS[setting]), job.stderr
    assert job.events == [("warning", "blame")] and job.report is None


@pytest.mark.parametrize(("guard", "status"), [("()", 1), ("Warning", 0)])
def test_a_warning_that_a_filter_raises_is_printed_once(guard, status, tmp_path):
    setting, ending = "warnings.simplefilter('error')", f"train(7, guard={guard})"
    job = run_job(tmp_path, IMPORTS, setting, TRAINING, ending, flags=["--on-anomaly", "warn"])
    assert (job.status, job.times_shown) == (status, 1), job.stderr
