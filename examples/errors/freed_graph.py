import torch

weight = torch.ones(3, requires_grad=True)
features = torch.tanh(weight)
features.sum().backward()
features.mean().backward()
