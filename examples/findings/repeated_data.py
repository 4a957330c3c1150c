import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

rows = TensorDataset(torch.randn(64, 4))
loader = DataLoader(rows, batch_size=8, sampler=DistributedSampler(rows, num_replicas=2, rank=0))
model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(3):
    for (x,) in loader:
        loss = model(x).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
