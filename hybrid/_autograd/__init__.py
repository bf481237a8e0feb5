"""How the ops meet PyTorch: autograd, torch.library, autocast and the other modes."""
