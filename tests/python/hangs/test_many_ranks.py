import importlib.util

from support import ROOT


def test_the_report_of_a_thousand_ranks_fits_one_screen(tmp_path):
    spec = importlib.util.spec_from_file_location("many", ROOT / "benchmarks/many_ranks.py")
    many = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(many)
    texts = many.copies_of(many.real_accounts(tmp_path), 1000)
    del texts[500:502]
    text = many.report_of([*texts, b"{ of another release"])
    assert len(text.splitlines()) <= 24
    assert "11 ranks (17, 114, 211, 308, ...) called barrier, and 987 ranks" in text
    assert "rank 17 has taken this branch once, and rank 0 never" in text
    assert "No answer has come from ranks 500 and 501." in text
