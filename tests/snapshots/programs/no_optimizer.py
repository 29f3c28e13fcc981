import outside
import torch

torch.manual_seed(3)
weights = torch.randn(3, requires_grad=True)
for _ in range(18):
    outside.step()
    (torch.randn(4, 3) @ weights - 1).square().mean().backward()
    with torch.no_grad():
        weights -= 0.05 * weights.grad
    weights.grad = None
outside.result(weights)
