import torch

import torchblame

scores = torch.linspace(0, 1, 6, requires_grad=True).view(2, 3) * 1.5
torchblame.check(scores <= 1, "scores are probabilities")
