"""A Click command that fits models in a pool of processes and in threads, and logs their errors."""

import logging.config
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import click
import torch
from common import clusters, run
from torch.nn.functional import cross_entropy


def fit(width, features=32):
    generator = torch.Generator().manual_seed(width)
    shapes = {"hidden": (features, width), "output": (width, 10)}
    weights = {name: torch.randn(shape, generator=generator) / 8 for name, shape in shapes.items()}

    def loss_of(weights):
        return cross_entropy((POINTS @ weights["hidden"]).relu() @ weights["output"], LABELS)

    for _ in range(40):
        slopes, loss = torch.func.grad_and_value(loss_of)(weights)
        weights = {name: weight - 0.05 * slopes[name] for name, weight in weights.items()}
    return loss.item()


@click.command()
@click.option("--widths", default="128,256,512")
def sweep(widths):
    global POINTS, LABELS
    logging.config.dictConfig({"version": 1, "root": {"level": "ERROR"}})
    POINTS, LABELS = clusters(1024, 32, 10)
    widths = [int(each) for each in widths.split(",")]
    with multiprocessing.get_context("fork").Pool(2) as pool:
        print("processes", pool.map(fit, widths))
    with ThreadPoolExecutor(1) as pool:
        for future in [pool.submit(fit, widths[0], features) for features in (32, 31)]:
            try:
                print("thread", future.result())
            except RuntimeError:
                logging.exception("a configuration does not fit the data")


if __name__ == "__main__":
    run(lambda: sweep(standalone_mode=False))
