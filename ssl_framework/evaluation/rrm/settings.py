"""The settings of an audit."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np

from ssl_framework.errors import InputError, require_between, require_known, require_positive
from ssl_framework.evaluation.descent import Training
from ssl_framework.evaluation.rrm.gaps import require_eta

MAX_TRIALS = 10_000
END_TO_END = "end-to-end"
"""The `classifier` of a procedure that is trained again for each trial."""
_TRAINING = [field.name for field in fields(Training)]
_OPTIONS_OF = {"ridge": ["penalty"], "linear": _TRAINING, "mlp": [*_TRAINING, "hidden_dim"]}


@dataclass(frozen=True)
class Settings:
    """`rrm_audit` documents these."""

    eta: float = 0.05
    trials: int = 20
    noise: str = "other"
    seed: int = 0
    classifier: str = "ridge"
    penalty: float = 1e-4
    hidden_dim: int = 64
    training: Training = field(default_factory=Training)

    def __post_init__(self) -> None:
        require_eta(self.eta)
        require_between(1, MAX_TRIALS, trials=self.trials)
        require_between(0, seed=self.seed)
        require_positive(penalty=self.penalty, hidden_dim=self.hidden_dim)
        require_known("noise", self.noise, ("other", "uniform"))

    @classmethod
    def of(cls, **options: Any) -> "Settings":
        """Build settings from flat options, where None means the default. Refuses another classifier's options."""
        given = {name: v.item() if isinstance(v, np.generic) else v for name, v in options.items() if v is not None}
        for name in given:
            require_known("audit setting", name, [*(f.name for f in fields(cls) if f.name != "training"), *_TRAINING])
        training = Training(**{name: given[name] for name in _TRAINING if name in given})
        settings = cls(training=training, **{name: value for name, value in given.items() if name not in _TRAINING})
        require_known("classifier", settings.classifier, _OPTIONS_OF)
        for name in given.keys() - settings.recorded().keys():
            takers = " or ".join(classifier for classifier, taken in _OPTIONS_OF.items() if name in taken)
            raise InputError(
                f"{name} is a setting of the {takers} classifier, not of {settings.classifier}. Remove it."
            )
        return settings

    def recorded(self) -> dict[str, Any]:
        """The settings that affect the result, as a flat dict."""
        flat = asdict(self) | asdict(self.training)
        options = _OPTIONS_OF.get(self.classifier, [])
        return {name: flat[name] for name in ("eta", "trials", "noise", "seed", "classifier", *options)}

    def change_probability(self, classes: int) -> float:
        """How likely a label is to change. Uniform noise sometimes draws the label that was there."""
        return self.eta * (classes - 1) / classes if self.noise == "uniform" else self.eta
