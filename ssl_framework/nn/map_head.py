import torch
from torch import Tensor, nn


class MapHead(nn.Module):
    """AMDIM's head, from `inputs` to `outputs` channels at each location of a map. It starts near the identity."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        last = nn.Conv2d(outputs, outputs, 1, bias=False)
        self.residual = nn.Sequential(nn.Conv2d(inputs, outputs, 1, bias=False), nn.ReLU(inplace=True), last)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, bias=False)
        self.norm = nn.BatchNorm2d(outputs)
        with torch.no_grad():
            last.weight.zero_()
            self.shortcut.weight.uniform_(-0.01, 0.01).diagonal().fill_(1)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.residual(x) + self.shortcut(x))
