"""An audit in words and table rows, for the screen and the report alike."""

import math

from ssl_framework.evaluation.rrm.audit import Audit

__all__ = ["GAPS", "ROWS", "cell", "experiment_findings", "findings"]

ROWS = {
    "train": ("Train", "clean classifier, training set"),
    "test": ("Test", "clean classifier, test set"),
    "train_eta": ("Train(η)", "noisy classifiers, true labels"),
    "ntrain_eta": ("NTrain(η)", "the same, on corrupted samples"),
    "generalization_gap": ("Generalization gap", "Train - Test"),
    "robustness_gap": ("Robustness gap", "Train - Train(η)"),
    "rationality_gap": ("Rationality gap", "NTrain(η) - Test"),
    "memorization_gap": ("Memorization gap", "Train(η) - NTrain(η)"),
    "rrm_bound": ("RRM bound", "the sum of those three"),
    "c_dc": ("C^dc", "deviation complexity"),
    "c_pc": ("C^pc", "prediction complexity"),
    "memorization_bound": ("Memorization bound", "Theorem II, from C^dc"),
    "bound_floor": ("  its floor", "the estimate's bias alone"),
    "memorization_bound_bits": ("  in bits", "as in the paper's tables"),
    "memorization_bound_pc": ("  from C^pc", "needs far more trials"),
    "memorization_bound_mdl": ("  from the size", "32 bits for each parameter"),
    "generalization_bound": ("Generalization bound", "robustness + rationality + bound"),
}
GAPS = ("robustness_gap", "rationality_gap", "memorization_gap")

_ADVICE = {
    "robustness_gap": "a few wrong labels hurt the classifier elsewhere too. Check the labels, or regularise it.",
    "rationality_gap": (
        "training images are easier than test images even when their labels are wrong. Look for a shift between the "
        "splits, or an encoder that treats the images it was pretrained on differently."
    ),
    "memorization_gap": (
        "the classifier fits individual labels. More labelled images, fewer parameters or more regularisation would "
        "narrow it."
    ),
}


def cell(audit: Audit, name: str) -> str:
    """A field with its standard error across trials."""
    value, error = getattr(audit.gaps, name), getattr(audit.gaps, f"{name}_se", math.nan)
    if name.startswith("c_"):
        return f"{value:,.1f}" + (f" ± {error:,.1f}" if error > 0 else "") + " nats"
    if name.startswith("memorization_bound") and value >= 1:
        return "100% (vacuous)"
    return f"{value:.2%}" + (f" ± {100 * error:.2f}" if error > 0 else "")


def setup(audit: Audit) -> str:
    settings = ", ".join(f"{name} {value}" for name, value in audit.settings.recorded().items() if value is not None)
    dim = f"{audit.dim:,} dimensions, " if audit.dim else ""
    samples = f"{audit.train_samples:,} training and {audit.test_samples:,} test samples"
    return f"{samples}, {dim}{len(audit.classes):,} classes; {settings}"


def findings(audit: Audit) -> list[str]:
    """Two findings: which gap dominates and what to do about it, and how informative the bound is."""
    return [_dominant_gap(audit), f"{_bound(audit)} {_floor(audit)}"]


def experiment_findings(audit: Audit) -> dict[str, str]:
    """A sentence on each experiment that was run."""
    gaps, sentences = audit.gaps, {}
    for name, variable in {"sweep_eta": "eta", "copies": "copies", "convergence": "trials"}.items():
        if rows := audit.experiments.get(name):
            first, last = rows[0] if len(rows) > 1 else vars(gaps), rows[-1]
            label = "η" if variable == "eta" else variable
            start = f"{label} = {first[variable]:g}" if variable in first else "the audit above"
            sentences[name] = (
                f"From {start} to {label} = {last[variable]:g}, the memorization gap goes from "
                f"{first['memorization_gap']:.1%} to {last['memorization_gap']:.1%}, and its bound from "
                f"{first['memorization_bound']:.1%} to {last['memorization_bound']:.1%}."
            )
    if result := audit.experiments.get("random_labels"):
        sentences["random_labels"] = (
            f"The classifier fits {result['train']:.1%} of fully random labels, where chance is {result['chance']:.1%} "
            "and an interpolating model fits all."
        )
    if result := audit.experiments.get("margin"):
        promise = f"promises Train(η) ≥ {result['train_eta_bound']:.1%}, at the margin {result['gamma']:.2f}"
        outcome = promise if result["train_eta_bound"] > 0 else "is vacuous: too few margins are wide enough at this η"
        sentences["margin"] = f"Lemma F.1 {outcome}. Train(η) was measured as {gaps.train_eta:.1%}."
    if result := audit.experiments.get("refit"):
        sentences["refit"] = (
            f"Refitting with each test point under a random label (Theorem 3.2) scores {result['test_refitted']:.1%}, "
            f"against Test {gaps.test:.1%} and NTrain(η) {gaps.ntrain_eta:.1%}. The encoder stays frozen, so a "
            "rationality gap that lies in the encoder isn't recovered."
        )
    return sentences


def _dominant_gap(audit: Audit) -> str:
    gaps = audit.gaps
    first, second, _ = sorted(GAPS, key=lambda gap: -getattr(gaps, gap))
    value, title = getattr(gaps, first), ROWS[first][0].lower()
    if value < 0.0005:
        return "No gap is measurable: the classifier does as well on new images as on its training set."
    if value < 2 * (error := _sampling_error(audit, first)):
        return (
            f"The {title} is the largest, at {value:.1%}, but that is within its sampling error (±{2 * error:.1%}), "
            "so no gap clearly dominates."
        )
    runner_up = getattr(gaps, second)
    verb = f"dominates, at {value:.1%}"
    if runner_up > value / 2 and value - runner_up < 2 * math.hypot(error, _sampling_error(audit, second)):
        verb = f"leads, at {value:.1%}, with the {ROWS[second][0].lower()} ({runner_up:.1%}) within error of it"
    if gaps.rrm_bound < 0.01:
        return (
            f"The {title} {verb}, but all three are small. What limits accuracy is the fit to the training set "
            f"({gaps.train:.1%}): try a better encoder, less regularisation or a larger classifier."
        )
    if audit.is_end_to_end and first == "memorization_gap" and value > 0.5:
        return (
            f"The {title} {verb}: the network learns most wrong labels by heart, so its training accuracy says "
            "nothing of its test accuracy."
        )
    return f"The {title} {verb}: {_ADVICE[first]}"


def _sampling_error(audit: Audit, gap: str) -> float:
    gaps, samples = audit.gaps, audit.train_samples
    error = getattr(gaps, f"{gap}_se")
    if math.isnan(error):  # one trial: the binomial error of its corrupted samples
        corrupted = samples * audit.settings.change_probability(len(audit.classes))
        error = 0 if gap == "robustness_gap" else math.sqrt(gaps.ntrain_eta * (1 - gaps.ntrain_eta) / corrupted)
    if gap == "rationality_gap":  # it compares two different samples of images
        error = math.hypot(error, audit.test_se, math.sqrt(gaps.ntrain_eta * (1 - gaps.ntrain_eta) / samples))
    return error


def _bound(audit: Audit) -> str:
    if audit.vacuous:
        return "The Theorem II bound is vacuous here: it promises no more than always guessing the commonest class."
    return f"Theorem II bounds the generalization gap by {audit.gaps.generalization_bound:.1%}."


def _floor(audit: Audit) -> str:
    gaps, trials = audit.gaps, audit.settings.trials
    floor = f"{gaps.bound_floor:.1%}"
    if gaps.bound_floor_measured < gaps.bound_floor / 2:  # the formula expects every kind of error to occur
        floor = f"{gaps.bound_floor_measured:.1%} as measured ({floor} by formula)"
    text = f"It is an estimate from {trials} trial{'s' * (trials > 1)}, whose memorization term has a floor of {floor}"
    if min(gaps.bound_floor, gaps.bound_floor_measured) >= 2:
        return f"{text}, so it needs far more samples or trials."
    # Bias adds to the bound's square.
    squared = gaps.c_dc / (2 * audit.train_samples * audit.settings.change_probability(len(audit.classes)) ** 2)
    bias = gaps.bound_floor_measured**2
    if bias > squared / 3 and squared - bias < 1:
        return f"{text}. More trials would tighten it: {4 * trials} would halve the floor."
    return f"{text}; more trials would change little."
