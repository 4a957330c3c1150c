import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 3)
scores = model(torch.randn(8, 4)).softmax(1)
loss = nn.CrossEntropyLoss()(scores, torch.randint(3, (8,)))
loss.backward()
