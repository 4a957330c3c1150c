"""What looking for findings adds to a watched step, between surveys and in one."""

import argparse
import functools

import torch
from loads import LOADS, Load
from measure import median_ratio, seconds

import torchblame
from torchblame._extension import C


def _drop(_report: torchblame.Report) -> None:
    """The load in bfloat16 has a true finding, which need not be shown here."""


def _time_step(load: Load, is_seeking: bool, is_surveyed: bool) -> float:
    with torchblame.detect_anomaly(on_finding=_drop if is_seeking else "off"):
        for _ in range(2):
            if is_surveyed:
                C.look_again()
            taken = seconds(load.step)
        return taken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--seconds", type=float, default=10, help="for each ratio")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| load | between surveys | in a survey |")
    print("|---|---|---|")
    for name in options.loads:
        torch.manual_seed(0)
        C.start_afresh()
        load = LOADS[name]()
        with torchblame.detect_anomaly(on_finding=_drop):
            for _ in range(40):  # The first survey is over by then.
                load.step()
        baseline = functools.partial(_time_step, load, False, False)
        ratios = [
            median_ratio(functools.partial(_time_step, load, True, is_surveyed), baseline, budget)
            for is_surveyed, budget in ((False, options.seconds), (True, options.seconds / 4))
        ]
        print(f"| {name} |", " | ".join(f"{each:.3f}" for each in ratios), "|", flush=True)


if __name__ == "__main__":
    main()
