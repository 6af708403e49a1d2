from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from pytorch_lightning import Callback, Trainer

from ssl_framework.callbacks.measuring import encode_in_run, labelled_data, log_now
from ssl_framework.console import announce
from ssl_framework.data import ImageDataModule
from ssl_framework.distributed import from_all_ranks, waiting_patiently
from ssl_framework.errors import InputError, require_positive
from ssl_framework.evaluation import Audit, Features, rrm_audit
from ssl_framework.evaluation.chunks import float64_device
from ssl_framework.evaluation.rrm.causes import NAMES, causes
from ssl_framework.evaluation.rrm.conditioned import keys_of
from ssl_framework.evaluation.rrm.figures import overview
from ssl_framework.evaluation.rrm.settings import Settings
from ssl_framework.lightning.internals import is_dev_run
from ssl_framework.lightning.position import is_due
from ssl_framework.loggers import publish
from ssl_framework.loggers.pictures import drawing, publish_table
from ssl_framework.reports.audit import write_report

if TYPE_CHECKING:
    from ssl_framework.methods import Method


class RRMGaps(Callback):
    """Audits the frozen encoder with noisy labels, and logs the gaps and bounds as `rrm/FIELD`.

    It runs every few epochs, at the end of `fit`, and under `validate`. The newest result is kept in `audit`, and
    written to rrm.json, report.html and rrm.png in the logger's folder. The picture and the findings also go to W&B.

    Args:
        every_n_epochs: How often to audit while fitting. None audits at the end only.
        max_samples: The most images to encode from each split; always the same ones. None takes them all.
        eta: The share of labels to corrupt.
        trials: The number of noisy trials.
        noise: "other" moves a label to another class; "uniform" draws from all of them.
        seed: Decides the noise.
        classifier: ridge, linear or mlp.
        penalty: The ridge penalty for each sample; 1e-4 by default.
        classifier_args: The settings of the linear or MLP classifier, as `rrm_audit` takes them.
        checks: Check the data for copies, shift and wrong labels.
    """

    def __init__(
        self,
        every_n_epochs: int | None = 10,
        max_samples: int | None = 50_000,
        eta: float = 0.05,
        trials: int = 20,
        noise: str = "other",
        seed: int = 0,
        classifier: str = "ridge",
        penalty: float | None = None,
        classifier_args: dict[str, Any] | None = None,
        checks: bool = True,
    ) -> None:
        require_positive(every_n_epochs=every_n_epochs, max_samples=max_samples)
        self.every_n_epochs, self.max_samples, self.checks = every_n_epochs, max_samples, checks
        noisy: dict[str, Any] = {"eta": eta, "trials": trials, "noise": noise, "seed": seed}
        self.settings = Settings.of(**noisy | {"classifier": classifier, "penalty": penalty} | (classifier_args or {}))
        self.audit: Audit | None = None
        self._data: ImageDataModule | None = None
        self._folder: str | None = None
        self._step: int | None = None

    def setup(self, trainer: Trainer, pl_module: "Method", stage: str) -> None:
        self._data = labelled_data(trainer, "The RRM audit")
        self._folder = trainer.log_dir if trainer.logger and not is_dev_run(trainer) else None
        self.audit, self._step = None, None

    def on_train_epoch_end(self, trainer: Trainer, pl_module: "Method") -> None:
        if is_due(trainer, self.every_n_epochs):
            self._log(pl_module)
            # Reading the metrics reduces them on every rank. A progress bar would do that on one rank only, and hang.
            _ = trainer.callback_metrics

    def on_train_end(self, trainer: Trainer, pl_module: "Method") -> None:
        # Early stopping decides after the hook above, and `log` isn't allowed in this one.
        if self._step != trainer.global_step and (metrics := self._measure(pl_module)):
            log_now(trainer, "rrm", metrics)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: "Method") -> None:
        if trainer.state.fn == "validate":
            self._log(pl_module)

    def _log(self, method: "Method") -> None:
        method.log_dict({f"rrm/{name}": value for name, value in self._measure(method).items()}, sync_dist=True)

    def _measure(self, method: "Method") -> dict[str, float]:
        self.audit, self._step = None, method.global_step
        if self._data is None:
            return {}
        splits = self._data.splits
        samples = (split.sample(self.max_samples, labelled=True) for split in (splits.for_classifiers, splits.val))
        (train, of_train), (val, of_val) = (encode_in_run(method.trainer, method.encoder, each) for each in samples)
        options = {"class_names": splits.classes, "checks": self.checks, "images": (of_train, of_val)}
        with waiting_patiently():  # for the first rank, which has all the features
            metrics = self._audit(method, train, val, options) if method.trainer.is_global_zero else {}
        return from_all_ranks(metrics)[0]

    def _audit(self, method: "Method", train: Features, val: Features, more: dict[str, Any]) -> dict[str, float]:
        assert self._data is not None
        device, options = float64_device(method.device), more | self.settings.recorded()
        try:
            self.audit = rrm_audit(train.values, train.labels, val.values, val.labels, device=device, **options)
        except InputError as error:  # a measurement that can't be made is no reason to lose the run
            announce(f"The RRM audit was skipped: {error}")
            return {}
        if self._folder:
            when = f", after {self._step:,} steps" if method.trainer.state.fn == "fit" else ""
            with drawing("rrm"):
                write_report({f"{type(method).__name__} on {self._data.title}{when}": self.audit}, self._folder)
                publish(method.trainer, "rrm", overview(self.audit))
                publish_table(method.trainer, "rrm/verdict", ["finding", "text"], _described(self.audit))
        found = {f"finding_{name}": float(name in self.audit.findings) for name in NAMES}
        metrics = asdict(self.audit.gaps) | keys_of(self.audit.conditioned) | found
        return {name: value for name, value in metrics.items() if value is not None}


def _described(audit: Audit) -> list[list[str]]:
    return [[finding.name, finding.text] for finding in causes(audit)] or [["none", *audit.verdict]]
