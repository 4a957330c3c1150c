import torch

weight = torch.ones(3, requires_grad=True)
bucket = weight // 0.25
bucket.sum().backward()
