"""Each report that the manual shows is what its example gives today."""

import re

import pytest

from support import ROOT, run_watched, text_of
from torchblame._util.options import FINDING_CODES

EXAMPLES = ROOT / "examples"


def without_line_numbers_of_torch(text):
    # The figures of a diverging run depend on the CPU.
    text = re.sub(r"(?m)(exploded from|Among the first was|The first was) .*$", r"\1", text)
    # CPython 3.11 puts the step of a loop on its whole line, and later releases on its iterable.
    text = re.sub(r"(?m)^( +\d+ \| for .*:\n +\|) +\^+", r"\1", text)
    return re.sub(r"(torch/[\w/]+\.py):\d+|\d+ torch frames?|rank \d", r"\1", text)


@pytest.mark.parametrize(
    ("example", "pages"),
    [
        ("overflow.py", ["README.md", "docs/report.md"]),
        ("skipped_batch.py", ["docs/hangs.md"]),
        ("float64_features.py", ["docs/errors/exception.md"]),
        *(
            (f"errors/{path.name}", [f"docs/errors/{path.stem}.md"])
            for path in sorted(EXAMPLES.glob("errors/*.py"))
        ),
        *(
            (f"findings/{code.replace('-', '_')}.py", ["docs/findings.md"])
            for code in FINDING_CODES
        ),
    ],
)
def test_the_manual_shows_real_reports(example, pages, tmp_path):
    _, report = run_watched(EXAMPLES / example, launcher=["--on-finding", "raise"], cwd=tmp_path)
    text = without_line_numbers_of_torch(text_of(report))
    for page in pages:
        assert text in without_line_numbers_of_torch((ROOT / page).read_text())


def test_the_manual_shows_a_real_report_on_memory(tmp_path):
    def without_figures(text):
        """How far the example gets, and what else is alive then, depends on the allocator."""
        return re.sub(r"(?m)^ +[\d.]+ \wiB  (?!losses).*\n|[\d.]+ (?=\wiB|tensors)", "", text)

    _, report = run_watched(EXAMPLES / "pile_up.py", cwd=tmp_path)
    page = (ROOT / "docs/errors/out_of_memory.md").read_text()
    assert without_figures(text_of(report)) in without_figures(page)


def test_the_manual_shows_a_real_report_of_a_death(tmp_path):
    def without_address(text):
        return re.sub(r"0x\w+", "", text)

    _, report = run_watched(EXAMPLES / "released_storage.py", cwd=tmp_path)
    assert without_address(text_of(report)) in without_address(
        (ROOT / "docs/deaths.md").read_text()
    )


def test_the_guide_explains_only_lines_that_its_report_has():
    guide = (ROOT / "docs/report.md").read_text().partition("## A report, line by line")[2]
    _, report, table = guide.partition("\n## ")[0].split("```")
    explained = re.findall(r"(?m)^\| `(.+?)` \|", table)
    assert explained and [line for line in explained if line not in report] == []
