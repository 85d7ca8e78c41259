"""From torch.export to a model file. Only this part of the package needs PyTorch."""
