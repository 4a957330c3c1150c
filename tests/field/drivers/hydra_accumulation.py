"""Trains an MLP that Hydra configures, with deep gradient accumulation and a long validation."""

import hydra
import torch
from common import clusters, run, show_training
from hydra.core.config_store import ConfigStore
from hydra.utils import instantiate
from torch.nn.functional import cross_entropy

ConfigStore.instance().store(
    name="job",
    node={
        "width": 1024,
        "batch_size": 256,
        "accumulation": 16,
        "layers": [
            {"_target_": "torch.nn.Linear", "in_features": 32, "out_features": "${width}"},
            {"_target_": "torch.nn.GELU"},
            {"_target_": "torch.nn.LayerNorm", "normalized_shape": "${width}"},
            {"_target_": "torch.nn.Linear", "in_features": "${width}", "out_features": 10},
        ],
        "optimizer": {"_target_": "torch.optim.AdamW", "lr": 1e-3},
    },
)


@hydra.main(version_base=None, config_name="job")
def main(config):
    model = torch.nn.Sequential(*instantiate(config.layers))
    optimizer = instantiate(config.optimizer, model.parameters())
    points, labels = clusters(1000 * config.batch_size, 32, 10)
    batches = list(
        zip(points.split(config.batch_size), labels.split(config.batch_size), strict=True)
    )
    training, validation = batches[: 20 * config.accumulation], batches[20 * config.accumulation :]
    losses = []
    for count, (points, labels) in enumerate(training, start=1):
        loss = cross_entropy(model(points), labels) / config.accumulation
        loss.backward()
        if count % config.accumulation == 0:
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    show_training(losses, model.parameters())

    with torch.no_grad():
        total = sum(cross_entropy(model(points), labels).item() for points, labels in validation)
    print("validation", total / len(validation))


if __name__ == "__main__":
    run(main)
