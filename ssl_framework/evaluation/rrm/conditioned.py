"""Ridge's gaps and bound, summed exactly over each sample's own noise. docs/explanation/rrm.md derives them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ssl_framework.evaluation.chunks import Scorer, score_chunks
from ssl_framework.evaluation.rrm.gaps import Gaps, three_gaps

MAX_CLASSES = 4096
"""Each trial fills a table of classes x classes counts."""

COUNTS_AT_ONCE = 2**25
SUFFIX = "_conditioned"
_GAPS = ("train_eta", "ntrain_eta", "robustness_gap", "rationality_gap", "memorization_gap", "rrm_bound")
FIELDS = (*_GAPS, "c_dc", "memorization_bound", "memorization_bound_bits", "generalization_bound")


@dataclass(frozen=True)
class Conditioned:
    """For each trial: its Train(η), its NTrain(η), its C^dc, and the C^dc of all trials up to it."""

    train_eta: Tensor
    ntrain_eta: Tensor
    c_dc: Tensor
    pooled_c_dc: Tensor
    samples: int
    eta: float

    def gaps(self, sampled: Gaps, trials: int | None = None) -> Gaps:
        """The paper's estimates with `FIELDS` and their errors replaced, from the first `trials` trials or all."""
        train_eta, ntrain_eta, c_dc = self.train_eta[:trials], self.ntrain_eta[:trials], self.c_dc[:trials]
        pooled, _ = three_gaps(sampled.train, sampled.test, train_eta.mean(), ntrain_eta.mean())
        pooled |= self._bounds(pooled, self.pooled_c_dc[len(c_dc) - 1])
        each, differences = three_gaps(sampled.train, sampled.test, train_eta, ntrain_eta)
        each |= self._bounds(each, c_dc) | differences
        errors = {f"{name}_se": _standard_error(values) for name, values in each.items()}
        return replace(sampled, **{name: value.item() for name, value in pooled.items()}, **errors)

    def _bounds(self, gaps: Mapping[str, Tensor], c_dc: Tensor) -> dict[str, Tensor]:
        bound = (c_dc / (2 * self.samples)).sqrt() / self.eta
        return {
            "c_dc": c_dc,
            "memorization_bound": bound.clamp(max=1),
            "memorization_bound_bits": (bound / math.sqrt(math.log(2))).clamp(max=1),
            "generalization_bound": gaps["robustness_gap"] + gaps["rationality_gap"] + bound.clamp(max=1),
        }


class Tally:
    """Counts, trial by trial, what each sample would be predicted as under every value of its own noise."""

    def __init__(self, labels: Tensor, leverage: Tensor, classes: int, eta: float) -> None:
        self.labels, self.leverage, self.classes, self.eta = labels, leverage, classes, eta
        self.chances = torch.full((classes,), eta / (classes - 1), dtype=torch.float64)
        self.chances[0] = 1 - eta
        self._total = torch.zeros(classes, classes, dtype=torch.float64)
        self._trials: list[list[float]] = []
        self._has_begun = False

    def predict(self, scorer: Scorer, features: Tensor, labelings: Tensor) -> Tensor:
        """The (labelings, n) predictions of the classifiers fitted to `labelings`, which are counted on the way.

        The first labeling of the first call is the clean one, which is no trial.
        """
        predictions, classes = torch.empty_like(labelings), self.classes
        unswayed = torch.empty_like(labelings)  # each sample's deviation when its own label has no say
        swayed = torch.zeros(len(labelings), classes, classes, dtype=torch.int32)
        for rows, scores in score_chunks(scorer, features):
            predictions[:, rows] = scores.argmax(2).T
            leverage = self.leverage[rows, None, None].to(scores).expand(-1, len(labelings), 1)
            scores.scatter_add_(2, labelings[:, rows].T[..., None].to(scores.device), -leverage)
            top, best = scores.max(2, keepdim=True)
            truth = self.labels[rows]
            label_under = (truth[:, None, None] + torch.arange(classes)) % classes  # for each value of the noise
            would_win = (scores > top - leverage).cpu().gather(2, label_under.expand(scores.shape))
            unswayed[:, rows] = (best[..., 0].T.cpu() - truth) % classes
            places = unswayed[:, rows].T + classes * torch.arange(len(labelings))
            swayed.view(-1, classes).index_add_(0, places.flatten(), would_win.flatten(0, 1).int())
        first, self._has_begun = int(not self._has_begun), True
        for deviations, wins in zip(unswayed[first:], swayed[first:], strict=True):
            self._add(deviations.bincount(minlength=classes)[:, None] - wins + wins.sum(0).diag())
        return predictions

    def result(self) -> Conditioned:
        train_eta, ntrain_eta, c_dc, pooled = torch.tensor(self._trials, dtype=torch.float64).T
        return Conditioned(train_eta, ntrain_eta, c_dc, pooled, len(self.labels), self.eta)

    def _add(self, counts: Tensor) -> None:
        """`counts[d, v]` is the number of samples whose deviation would be d if their noise were v."""
        given_noise = counts.double() / len(self.labels)
        self._total += given_noise
        right, pooled = given_noise[0], self._total / (len(self._trials) + 1)
        accuracies = (right @ self.chances).item(), right[1:].mean().item()
        self._trials.append([*accuracies, self._complexity(given_noise), self._complexity(pooled)])

    def _complexity(self, given_noise: Tensor) -> float:
        """n I(deviation; noise), as n (H(deviation) - H(deviation | noise))."""
        entropy = torch.special.entr(given_noise @ self.chances).sum()
        return len(self.labels) * max(0.0, (entropy - torch.special.entr(given_noise).sum(0) @ self.chances).item())


def keys_of(gaps: Gaps | None) -> dict[str, Any]:
    """The conditioned estimates as rrm.json names them. Each is None if there are none."""
    names = [(name + end, name + SUFFIX + end) for end in ("", "_se") for name in FIELDS]
    return {key: getattr(gaps, name, None) for name, key in names}


def headline_of(row: Mapping[str, Any]) -> dict[str, Any]:
    """A row of a sweep, with its conditioned estimates in place of the paper's if it has any."""
    return {**row} | {name.replace(SUFFIX, ""): value for name, value in row.items() if SUFFIX in name}


def _standard_error(values: Tensor) -> float:
    return values.std().item() / math.sqrt(len(values)) if len(values) > 1 else math.nan
