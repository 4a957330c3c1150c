import torch

weight = torch.ones(3, requires_grad=True)
features = torch.tanh(weight).detach()
features.square().mean().backward()
