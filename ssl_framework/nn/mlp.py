from itertools import pairwise

from torch import Tensor, nn

from ssl_framework.errors import InputError


class MLP(nn.Sequential):
    """Linear layers through the given widths, with batch norm and ReLU between them: `MLP(2048, 4096, 256)`.

    Args:
        widths: The input's width, any hidden widths, and the output's.
        norm: Whether hidden layers have batch norm. Without it, every layer has a bias.
        output_norm: Whether to end with a batch norm that scales but doesn't shift, as SimCLR does.
    """

    def __init__(self, *widths: int, norm: bool = True, output_norm: bool = False) -> None:
        if len(widths) < 2 or min(widths) < 1:
            raise InputError(f"A head needs positive input and output widths, such as (512, 128), but has {widths}.")
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(widths[:-1]):
            layers.append(nn.Linear(inputs, outputs, bias=not norm))
            layers += [nn.BatchNorm1d(outputs), nn.ReLU(inplace=True)] if norm else [nn.ReLU(inplace=True)]
        layers.append(nn.Linear(widths[-2], widths[-1], bias=not norm))
        if output_norm:
            layers.append(nn.BatchNorm1d(widths[-1]))
            layers[-1].register_parameter("bias", None)
        super().__init__(*layers)


class JigsawHead(nn.Module):
    """One embedding from the (B x pieces, width) features of an image's pieces: an MLP on each, then a linear layer."""

    def __init__(self, pieces: int, *widths: int) -> None:
        super().__init__()
        self.each, self.join = MLP(*widths, norm=False), nn.Linear(pieces * widths[-1], widths[-1])

    def forward(self, features: Tensor) -> Tensor:
        return self.join(self.each(features).reshape(-1, self.join.in_features))
