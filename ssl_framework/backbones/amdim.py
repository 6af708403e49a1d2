"""AMDIM's own encoder. It never pads, so a location sees a limited patch and can't tell where it lies."""

from torch import Tensor, nn
from torch.nn import functional as F

from ssl_framework.backbones.registry import register_built_in
from ssl_framework.errors import InputError, require_positive


class _Unit(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, batch_norm: bool) -> None:
        super().__init__()
        last = nn.Conv2d(outputs, outputs, 1, bias=False)
        nn.init.zeros_(last.weight)
        self.residual = nn.Sequential(
            nn.Conv2d(inputs, outputs, kernel, stride, bias=False),
            nn.BatchNorm2d(outputs) if batch_norm else nn.Identity(),
            nn.ReLU(inplace=True),
            last,
        )
        self.pool = nn.AvgPool2d(kernel, stride) if kernel > 1 else nn.Identity()
        self.new_channels = outputs - inputs

    def forward(self, x: Tensor) -> Tensor:
        shortcut = self.pool(x)
        if self.new_channels:
            shortcut = F.pad(shortcut, (0, 0, 0, 0, 0, self.new_channels))
        return self.residual(x) + shortcut


class AMDIMEncoder(nn.Module):
    """Gives 7x7 and 5x5 feature maps, and a 1x1 output that is the representation.

    Args:
        image_size: 32, 64 or 128.
        width: The stem's channels (the paper's ndf). The last blocks have 4 times as many at 32 px, else 8 times.
        dim: The output's channels (n_rkhs); at least as many as the last blocks have.
        depth: Units in each block.
        batch_norm: Whether units have batch norm.
    """

    def __init__(
        self, image_size: int, width: int = 128, dim: int = 1024, depth: int = 3, batch_norm: bool = False
    ) -> None:
        super().__init__()
        require_positive(width=width, dim=dim, depth=depth)
        if image_size not in (32, 64, 128):
            raise InputError(f"The amdim backbone takes an image_size of 32, 64 or 128, not {image_size}.")
        top = width * (4 if image_size == 32 else 8)
        if dim < top:
            raise InputError(f"The amdim backbone's dim ({dim}) must be at least {top}. Raise it, or lower width.")

        def block(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Sequential:
            rest = [_Unit(outputs, outputs, 1, 1, batch_norm) for _ in range(depth - 1)]
            return nn.Sequential(_Unit(inputs, outputs, kernel, stride, batch_norm), *rest)

        layers: list[nn.Module] = []
        if image_size == 128:
            layers += [nn.Conv2d(3, width, 5, 2, padding=2, padding_mode="reflect"), nn.ReLU(inplace=True)]  # 64
        layers += [nn.Conv2d(width if layers else 3, width, 3), nn.ReLU(inplace=True)]  # 30 or 62
        if image_size == 32:
            layers += [_Unit(width, width, 1, 1, batch_norm)]  # 30
        else:
            layers += [block(width, top // 4, 4, 2)]  # 30
        layers += [block(top // 4, top // 2, 4, 2), block(top // 2, top, 2, 2)]  # 14, 7
        self.to_7 = nn.Sequential(*layers, nn.BatchNorm2d(top) if batch_norm else nn.Identity())
        self.to_5 = block(top, top, 3, 1)
        self.to_1 = nn.Sequential(block(top, top, 3, 1), _Unit(top, dim, 3, 1, batch_norm), nn.BatchNorm2d(dim))

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_maps(x)[0]

    def forward_maps(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        map_7 = self.to_7(x)
        map_5 = self.to_5(map_7)
        return self.to_1(map_5), [map_7, map_5]


register_built_in("amdim", AMDIMEncoder, image_size=128)
