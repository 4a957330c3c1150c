import torch

predicted, true = torch.tensor([0.5, -0.25]), torch.tensor([0.75, 0.5])
error = (predicted.log() - true.log()).square().mean()
print("validation error", error.item())
