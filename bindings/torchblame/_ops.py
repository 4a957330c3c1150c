import torchblame._native
