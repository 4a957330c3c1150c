"""Learns embeddings with pytorch-metric-learning's miner, memory across batches and ArcFace."""

import torch
from common import clusters, descend, run, show_training
from pytorch_metric_learning import losses, miners
from torch import nn


def main():
    points, labels = clusters(40 * 256, 128, 32)
    encoder = nn.Sequential(nn.Linear(128, 1024), nn.ReLU(), nn.Linear(1024, 64))
    contrastive = losses.CrossBatchMemory(
        losses.ContrastiveLoss(), 64, memory_size=1024, miner=miners.MultiSimilarityMiner()
    )
    arcface = losses.ArcFaceLoss(num_classes=32, embedding_size=64)
    weights = [*encoder.parameters(), *arcface.parameters()]
    optimizer = torch.optim.Adam(weights, lr=1e-3)
    history = []
    for batch, classes in zip(points.split(256), labels.split(256), strict=True):
        embeddings = encoder(batch)
        loss = contrastive(embeddings, classes) + 0.1 * arcface(embeddings, classes)
        history.append(descend(optimizer, loss))
    show_training(history, weights)


if __name__ == "__main__":
    run(main)
