import torch

weight = torch.ones(3, requires_grad=True)
gate = torch.sigmoid(weight)
gate[0].zero_()
gate.sum().backward()
