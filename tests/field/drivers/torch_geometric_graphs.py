"""Classifies batches of random graphs of uneven sizes with graph convolution and attention."""

import random

import torch
from common import descend, run, show_training
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GATConv, GCNConv, global_mean_pool


class GraphClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = GCNConv(16, 64)
        self.attention = GATConv(64, 16, heads=4, dropout=0.1)
        self.head = nn.Linear(64, 3)

    def forward(self, graphs):
        nodes = self.convolution(graphs.x, graphs.edge_index).relu()
        nodes = self.attention(nodes, graphs.edge_index).relu()
        return self.head(global_mean_pool(nodes, graphs.batch))


def random_graph():
    size, label = random.randint(40, 120), random.randrange(3)
    edges = torch.randint(size, (2, 4 * size))
    return Data(x=torch.randn(size, 16) + 0.2 * label, edge_index=edges, y=torch.tensor([label]))


def main():
    loader = DataLoader([random_graph() for _ in range(640)], batch_size=32, shuffle=True)
    model = GraphClassifier()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    losses = [
        descend(optimizer, nn.functional.cross_entropy(model(graphs), graphs.y))
        for _ in range(3)
        for graphs in loader
    ]
    show_training(losses, model.parameters())


if __name__ == "__main__":
    run(main)
