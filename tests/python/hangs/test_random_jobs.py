"""TORCHBLAME_JOBS says how many seeds to run."""

import collections
import os
from concurrent.futures import ThreadPoolExecutor

from fuzz.ranks import job_of

from support import mark_at
from support.hangs import start


def outcome_of(seed, folder):
    folder.mkdir()
    program = job_of(seed)
    with start(folder, program.source, timeout=program.timeout) as running:
        job = running.until_report()
    if program.fault is None:
        return "healthy" if (job.status, job.report, job.stderr) == (0, None, "") else "disturbed"
    if not job.report or job.report["kind"] != "hang":
        return "unreported"
    if job.blamed == "blame":
        return "right"
    if job.report["evidence"]["hang"]["is_certain"]:
        return "wrong and certain"
    return "candidate" if "blame" in map(mark_at, job.report["related"]) else "missed"


def test_no_healthy_job_is_reported_and_no_wrong_line_is_certain(tmp_path):
    seeds = range(int(os.environ.get("TORCHBLAME_JOBS", "24")))
    with ThreadPoolExecutor(5) as pool:
        outcomes = pool.map(lambda seed: outcome_of(seed, tmp_path / str(seed)), seeds)
    found = collections.defaultdict(list)
    for seed, outcome in zip(seeds, outcomes, strict=True):
        found[outcome].append(seed)
    print({name: each if len(each) < 40 else len(each) for name, each in found.items()})
    assert found["disturbed"] == found["unreported"] == found["wrong and certain"] == []
    assert len(found["right"]) >= 0.75 * (len(seeds) - len(found["healthy"]))
