import torch

table = torch.rand(64, 16)
model = torch.nn.Linear(16, 16)
for _ in range(2):
    model(torch.randn(64, 16) * table).square().mean().backward()
    table.untyped_storage().resize_(0)  # This frees the memory of a tensor that is still in use.
