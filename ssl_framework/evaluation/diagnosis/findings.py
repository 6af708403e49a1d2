"""From the checks' facts to findings in plain words, weightiest first."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ssl_framework.evaluation.diagnosis.checks import LABELS_PER_DIMENSION
from ssl_framework.evaluation.diagnosis.shift import MIN_DROP
from ssl_framework.evaluation.imbalance import Accuracy
from ssl_framework.evaluation.intervals import Difference
from ssl_framework.evaluation.protocols import counted

Facts = Mapping[str, Any]

MIN_SHARE = 0.01
MIN_REDUNDANT = 0.05
MIN_WRONG = 0.05
MIN_GROUPED = 0.2
CLASSIFIER_WEIGHT = 0.05
"""The weight of a fault of the classifier. A larger fault of the data goes first, since it distorts every score."""

_UNPROVEN = CLASSIFIER_WEIGHT / 2  # any other finding may be why a classifier is no better than guessing
_MIN_INFERRED, _MISSES_RARE = 0.1, 0.15
_NAMED_CLASSES, _ENOUGH_TESTED = 4, 30


class Finding(NamedTuple):
    """A cause of poor or misleading accuracy. Its `weight` is about the share of the images that it concerns."""

    name: str
    weight: float
    text: str


def findings_of(facts: Facts | None, others: Iterable[Finding] = ()) -> list[Finding]:
    """The findings about the data and the `others`, weightiest first."""
    about_data = [*_of_splits(facts), *_of_training(facts)] if facts else []
    found = sorted([*about_data, *others], key=lambda finding: -finding.weight)
    first = next((finding for finding in found if finding.name == "no_signal"), None)
    return [finding for finding in found if finding.name != "no_signal" or finding is first]


def names_of(findings: Iterable[Finding]) -> list[str]:
    return list(dict.fromkeys(finding.name for finding in findings))


def verdict_of(facts: Facts | None, findings: Sequence[Finding]) -> list[str]:
    """A paragraph for each finding, or one that says that all is well and how far the checks could see."""
    texts = [finding.text for finding in findings]
    if not facts:
        return [*texts, "The data was not checked for copies, shift or wrong labels."]
    if texts:
        return texts
    splits, wrong = facts["splits"].values(), facts["wrong_labels"]
    leaked = sum(split["leaked_images"] for split in splits)
    seen = [f"only {counted(leaked, 'leaked image')}" if leaked else "no leaked images"] * bool(splits)
    shifts = {name: split["shift"] for name, split in facts["splits"].items() if split["shift"]}
    too_small = [name for name in shifts if facts["splits"][name]["images"] < _ENOUGH_TESTED]
    shifts = {name: shift for name, shift in shifts.items() if name not in too_small}
    if shifts and facts["train_images"] < _ENOUGH_TESTED:
        too_small, shifts = ["training"], {}
    distinct = {name: shift["auc"] for name, shift in shifts.items() if shift["distinct"]}
    seen += ["no shift that costs accuracy" if distinct else "no shift between the splits"] * bool(shifts)
    seen += ["no sign that many labels are wrong"] * bool(wrong)
    seen = seen or ["few copies" if facts["redundant_images"] else "no copies"]
    text = f"All is well: the checks found {_listed(seen)}."
    for name, auc in distinct.items():
        text += f" The {name} images can be told from the training images (AUC {auc:.2f}), so may have another source."
    text += "".join(f" There are too few {name} images to show a shift." for name in too_small)
    if facts["held_out_accuracy"] is not None and not wrong:
        text += " There are too few labels, or the features are too weak, to tell whether many labels are wrong."
    elif wrong and wrong["high"] >= 2 * MIN_WRONG:
        text += f" With these features and this many labels, up to {wrong['high']:.0%} of wrong ones could go unseen."
    return [text + _unconfirmed(facts)]


def no_signal(score: float, baseline: float, what: str = "score") -> Finding:
    whose, missed = ("probe", "is labelled") if what == "score" else ("classifier", "separates the classes")
    text = (
        f"The {whose}'s {what}, {score:.1%}, is not clearly above the {baseline:.1%} of ignoring the image. "
        f"There may be too few test images or groups to tell, or the encoder may not see what {missed}."
    )
    return Finding("no_signal", _UNPROVEN, text)


def against_guessing(found: Accuracy, classes: Sequence[object]) -> Iterator[Finding]:
    """Whether a classifier can't be told from one that ignores the image, or owes its accuracy to a large class."""
    is_plain = found.interval[0] > found.baseline
    if found.uneven and found.balanced_interval[0] <= found.balanced_baseline:
        yield no_signal(found.balanced_accuracy, found.balanced_baseline, "balanced accuracy")
    elif not found.uneven and not is_plain:
        yield no_signal(found.accuracy, found.baseline, "accuracy")
    elif found.uneven and (not is_plain or found.accuracy - found.balanced_accuracy >= _MISSES_RARE):
        text = (
            f"The classes are uneven, so the accuracy of {found.accuracy:.1%} says little: always answering "
            f"{str(classes[found.commonest])!r} gets {found.baseline:.1%}. Averaged over the classes, the accuracy "
            f"is {found.balanced_accuracy:.1%}, where guessing gets {found.balanced_baseline:.1%}."
        )
        yield Finding("imbalance", _UNPROVEN, text)


def trained_on(about: Facts) -> Iterator[Finding]:
    """`about` is from `Folds.about`."""
    if count := about["trained_on"]:
        text = (
            f"The encoder was trained on {count:,} of the {about['samples']:,} scored images, or on others of their "
            "groups, so new images may score much lower. Label some images that it hasn't seen."
        )
        yield Finding("trained_on", count / about["samples"], text)


def _of_splits(facts: Facts) -> Iterator[Finding]:
    for name, split in facts["splits"].items():
        share, shift = split["leaked_images"] / split["images"], split["shift"]
        has_leak = share >= MIN_SHARE and split["leaked_images"] > 1
        if shift and shift["shifted"]:
            shifted = sum(row["test_images"] for row in shift["by_class"] if row["shifted"])
            concerned = 1.0 if shift["distinct"] and not shifted else shifted / max(1, shift["test_images"])
            weight = max(concerned, shift["drop"] if shift["drop"] > 0 else 0, share * has_leak)  # a leak hides a shift
            yield Finding("shift", weight, _shift(name, shift, has_leak))
        if has_leak:
            yield Finding("leak", share, _leak(name, split) + _unconfirmed(facts))
        cut = (split["images_of_training_groups"] - split["leaked_images"]) / split["images"]
        if cut >= (MIN_SHARE if facts["groups"] == "given" else _MIN_INFERRED):
            yield Finding("groups", cut, _cut_groups(name, split, facts["groups"]))
        if (unseen := split["unseen_images"] / split["images"]) >= MIN_SHARE:
            count = f"{split['unseen_images']:,} of {split['images']:,} {name} images"
            yield Finding("unseen_classes", unseen, f"{count} are of classes that have no training images.")


def _of_training(facts: Facts) -> Iterator[Finding]:
    images, labelled, dim = facts["images"], facts["labelled_images"], facts["dim"]
    if (blank := facts["blank_images"] / images) >= MIN_SHARE:
        text = f"{facts['blank_images']:,} of {images:,} images are blank: each is one flat colour."
        yield Finding("blank", blank, f"{text} If the files have more than 8 bits, check their value_range.")
    if facts["beats_guessing"] is False:
        text = (
            "A linear classifier on these features is not clearly better than guessing, on training images that it "
            "hasn't seen. The labels may not belong to the images, or the encoder may not see what separates them."
        )
        yield Finding("no_signal", 0.5, text)
    elif wrong := _wrong_labels(facts):
        yield wrong
    if facts["held_out_accuracy"] is not None and labelled < LABELS_PER_DIMENSION * dim:
        text = (
            f"There are too few labels for the dimensions: {labelled:,} for {dim:,}. A linear classifier can then fit "
            "nearly any labels, so its training accuracy says nothing of its test accuracy."
        )
        if (gain := facts["gain_from_doubling"]) and gain["low"] > 0:
            text += f" More labels should help: doubling them to this number gave {Difference(**gain)} on held-out "
            text += "training images."
        yield Finding("few_labels", CLASSIFIER_WEIGHT, text)
    if not facts["splits"] and facts["groups"] == "inferred" and facts["grouped_share"] >= MIN_GROUPED:
        text = (
            f"The {images:,} images fall into {facts['group_count']:,} groups that look alike, such as shots of one "
            "object. Our commands keep each group on one side of a split. A random split would score too high."
        )
        yield Finding("groups", _UNPROVEN, text)
    conflicting = facts["conflicting_images"]
    if facts["redundant_images"] / facts["train_images"] >= MIN_REDUNDANT or (
        facts["redundant_images"] > 1 and conflicting / images >= MIN_SHARE
    ):
        text = (
            f"{facts['redundant_images']:,} of {facts['train_images']:,} training images are copies of others, so a "
            "validation set drawn from them at random would score too high."
        )
        text += f" {conflicting:,} images are in groups of copies whose labels disagree." * bool(conflicting)
        yield Finding("copies", conflicting / images, text + _unconfirmed(facts))


def _wrong_labels(facts: Facts) -> Finding | None:
    if not (wrong := facts["wrong_labels"]):
        return None
    # Weak features level off below full agreement on right labels too, so they need more evidence.
    weakness = max(0.0, 0.7 - facts["held_out_accuracy"] / (1 - wrong["low"]))
    if wrong["mean"] >= MIN_WRONG and wrong["low"] >= 0.03 + weakness:
        text = (
            f"About {wrong['mean']:.0%} of the training labels look wrong ({100 * wrong['low']:.0f} to "
            f"{wrong['high']:.0%}): a classifier that hasn't seen an image disagrees with its label that often, "
            "however sure it is. Review them: classes that the encoder can't separate have the same effect."
        )
        return Finding("labels", wrong["mean"], text)
    for name, split in facts["splits"].items():
        shift = split["shift"]
        if (
            shift
            and -shift["drop"] - _cost_of_leaving_out(shift) >= max(MIN_DROP, 3 * shift["drop_se"])
            and shift["auc"] < 0.6
        ):
            text = (
                f"The training labels look less reliable than the {name} labels. The images are alike, but a "
                f"classifier agrees with {shift['test']:.1%} of the {name} labels and only {shift['held_out']:.1%} of "
                "the training labels that it hasn't seen."
            )
            return Finding("labels", -shift["drop"] / shift["test"], text)
    return None


def _cost_of_leaving_out(shift: Facts) -> float:
    """A left-out image's class lacks one of its n images. In simulations, that cost up to 2 / n of accuracy."""
    return sum(2 / row["train_images"] * row["test_images"] for row in shift["by_class"]) / max(1, shift["test_images"])


def _leak(name: str, split: Facts) -> str:
    text = f"{split['leaked_images']:,} of {split['images']:,} {name} images are copies of training images."
    if math.isnan(split["accuracy_on_leaked"]):
        return text
    if math.isnan(split["accuracy_without_leaked"]):
        return f"{text} Their accuracy, {split['accuracy']:.1%}, says nothing of new images."
    text += f" Accuracy is {split['accuracy']:.1%} with them and {split['accuracy_without_leaked']:.1%} without."
    new = split["images"] - split["leaked_images"]
    return text + f" That rests on only {counted(new, 'image')}." * (new < _ENOUGH_TESTED)


def _cut_groups(name: str, split: Facts, grouping: str) -> str:
    new = split["images"] - split["images_of_training_groups"]
    kind = "are of groups that training has too" if grouping == "given" else "closely resemble training images"
    text = f"The split cuts groups: {split['images_of_training_groups']:,} of {split['images']:,} {name} images {kind}."
    if math.isnan(split["accuracy"]):
        return text
    if new < _ENOUGH_TESTED:
        return f"{text} The accuracy on that split, {split['accuracy']:.1%}, says little of new groups."
    return f"{text} Accuracy is {split['accuracy']:.1%} with them and {split['accuracy_on_new_groups']:.1%} without."


def _shift(name: str, shift: Facts, has_leak: bool) -> str:
    rows = sorted((row for row in shift["by_class"] if row["shifted"]), key=lambda row: -row["drop"])
    subject = f"The {name} images{' that are not copies' * has_leak}"
    if not rows or len(rows) > max(1, len(shift["by_class"]) / 2):
        return f"{subject} differ from the training images: {_evidence(name, shift)}."
    named = [repr(str(row["class"])) for row in rows[:_NAMED_CLASSES]]
    named += [f"{len(rows) - _NAMED_CLASSES:,} more"] * (len(rows) > _NAMED_CLASSES)
    text = f"{subject} differ from the training images in the class{'es' * (len(rows) > 1)} {_listed(named)}."
    return f"{text} For {named[0]}, {_evidence(name, rows[0])}."


def _evidence(name: str, row: Facts) -> str:
    accuracies = f"{row['held_out']:.1%} on held-out training images and {row['test']:.1%} on {name} images"
    evidence = [f"a linear probe scores {accuracies}"] * (not math.isnan(row["drop"]))
    if row["auc"] > 0.5 + 2 * row["auc_se"]:
        evidence.append(f"the features tell the splits apart with an AUC of {row['auc']:.2f}")
    return ", and ".join(evidence)


def _unconfirmed(facts: Facts) -> str:
    return " Without the images, copies were judged by their features alone." * (facts["copies_by"] == "features")


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
