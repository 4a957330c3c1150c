"""The time of a report on memory, beside that of one collection of the same heap by Python."""

import gc

import torch
from measure import seconds

import torchblame


def _time_report() -> float:
    def fail() -> None:
        try:
            with torchblame.step():
                raise MemoryError
        except MemoryError as error:
            report = torchblame.report_of(error)
            assert report is not None and "cut off" not in str(report)

    return min(seconds(fail) for _ in range(3))


def _row(tensors: int, objects: int, has_graphs: bool) -> str:
    weight = torch.ones(256, requires_grad=has_graphs)
    with torchblame.detect_anomaly():
        kept = [weight.exp() for _ in range(tensors)]
    records = [{"tokens": [number]} for number in range(objects // 2)]
    report, collection = _time_report(), seconds(gc.collect)
    cells = (f"{len(kept):,}", f"{2 * len(records):,}", "yes" if has_graphs else "no")
    return f"| {' | '.join(cells)} | {report:.2f} | {report / collection:.1f} |"


def main() -> None:
    print("| tensors | other objects | graphs | seconds | over `gc.collect()` |")
    print("|---" * 5 + "|")
    for scale in (1, 2, 4):
        for has_graphs in (False, True):
            print(_row(50_000 * scale, 1_500_000 * scale, has_graphs), flush=True)


if __name__ == "__main__":
    main()
