"""The share of its time that a process loses to our searches while it fills a buffer on purpose."""

import argparse
import time
from unittest import mock

import torch
from loads import LOADS
from modes import with_record

from torchblame._launch import STARTED, growth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=4000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    react, spent = growth.Growth.on_new_high, []

    def timed(self: growth.Growth, is_between_steps: bool, size: int) -> int:
        began = time.perf_counter()
        mark = react(self, is_between_steps, size)
        spent.append(time.perf_counter() - began)
        return mark

    print("| buffer, MB | seconds of the process | longest pause, ms | share lost |")
    print("|---" * 4 + "|")
    with (
        mock.patch.object(growth.Growth, "on_new_high", timed),
        with_record(LOADS["lstm"]()) as step,
    ):
        buffer: list[torch.Tensor] = []
        while (megabytes := 4 * len(buffer)) < options.megabytes:
            buffer.append(torch.ones(1 << 20))
            step()
            if megabytes + 4 in (options.megabytes // 10, options.megabytes):
                age = time.time() - STARTED
                longest, share = 1000 * max(spent), sum(spent) / age
                print(f"| {megabytes + 4} | {age:.1f} | {longest:.0f} | {share:.2%} |")


if __name__ == "__main__":
    main()
