"""Linear classifiers and small MLPs by gradient descent. Many labelings train as one batched model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ssl_framework.console import progress
from ssl_framework.errors import InputError, require_between, require_known, require_positive
from ssl_framework.evaluation.chunks import WEIGHTS_AT_ONCE, Scorer, Standardizer
from ssl_framework.seeding import seeded, seeded_permutation

_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adam": partial(torch.optim.Adam, lr=2e-4, betas=(0.8, 0.999)),
    "sgd": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
}


@dataclass(frozen=True)
class Training:
    """Hyperparameters, by default the RRM paper's. The learning rate is constant: 2e-4 for Adam and 0.1 for SGD."""

    optimizer: str = "adam"
    loss: str = "cross_entropy"
    lr: float | None = None
    weight_decay: float = 1e-6
    epochs: int = 100
    batch_size: int = 512
    standardize: bool = False

    def __post_init__(self) -> None:
        require_known("optimizer", self.optimizer, _OPTIMIZERS)
        require_known("loss", self.loss, ("cross_entropy", "squared"))
        require_positive(lr=self.lr, epochs=self.epochs, batch_size=self.batch_size)
        require_between(0, weight_decay=self.weight_decay)


class _Copies(nn.Module):
    """Independent networks that start equal and share their input, so that their first layers are one product."""

    def __init__(self, copies: int, widths: list[int]) -> None:
        super().__init__()
        first, *second = (nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths))
        self.copies = copies
        self.weight = nn.Parameter(first.weight.detach().repeat(copies, 1))
        self.bias = nn.Parameter(first.bias.detach().repeat(copies))
        originals = (parameter for layer in second for parameter in (layer.weight, layer.bias))
        self.head = nn.ParameterList(parameter.detach().repeat(copies, 1, 1) for parameter in originals)

    def forward(self, x: Tensor) -> Tensor:
        x = F.linear(x, self.weight, self.bias).unflatten(1, (self.copies, -1))  # (B, copies, width)
        if self.head:
            weight, bias = self.head
            x = torch.baddbmm(bias, x.relu().transpose(0, 1), weight.mT).transpose(0, 1)
        return x


class Descent:
    """A linear classifier or, with `hidden_dim`, an MLP. All labelings share the initial weights and batch order."""

    def __init__(
        self,
        features: Tensor,
        classes: int,
        training: Training,
        hidden_dim: int | None,
        seed: int,
        device: torch.device,
    ) -> None:
        self.features, self.training, self.seed, self.device = features, training, seed, device
        self.widths = [features.shape[1], *([hidden_dim] if hidden_dim else []), classes]
        self.parameters = sum((inputs + 1) * outputs for inputs, outputs in pairwise(self.widths))
        self.standardize = Standardizer(features, device, torch.float32) if training.standardize else None

    def fit(self, labelings: Tensor) -> Iterator[Scorer]:
        """Fit a classifier to each row of the (labelings, N) labels, and yield them in order, in groups."""
        for group in labelings.split(max(1, WEIGHTS_AT_ONCE // self.parameters)):
            with torch.inference_mode(False), torch.enable_grad():  # Lightning validates without gradients
                network = self._train(group.T.to(self.device))
            yield partial(self._scores, network)

    def _scores(self, network: nn.Module, features: Tensor) -> Tensor:
        return network(self.standardize(features) if self.standardize else features.to(self.device, torch.float32))

    def _train(self, labels: Tensor) -> nn.Module:
        settings = self.training
        with seeded(self.seed):
            network = _Copies(labels.shape[1], self.widths).to(self.device)
        rate = {"lr": settings.lr} if settings.lr else {}
        optimizer = _OPTIMIZERS[settings.optimizer](network.parameters(), weight_decay=settings.weight_decay, **rate)
        for epoch in progress(range(settings.epochs), f"Training {network.copies} classifiers"):
            for rows in seeded_permutation(len(labels), self.seed, epoch).split(settings.batch_size):
                scores, targets = self._scores(network, self.features[rows]).flatten(0, 1), labels[rows].flatten()
                if settings.loss == "squared":
                    loss = F.mse_loss(scores, F.one_hot(targets, self.widths[-1]).float())
                else:
                    loss = F.cross_entropy(scores, targets)
                optimizer.zero_grad()
                (loss * network.copies).backward()  # the sum of the copies' means, so each learns as if alone
                optimizer.step()
            if not loss.isfinite():
                raise InputError(f"The classifier diverged in epoch {epoch + 1}. Lower lr, or turn standardize on.")
        return network.requires_grad_(False)
