"""How a score was kept to new images, in words."""

from collections.abc import Iterator, Mapping
from typing import Any


def in_words(about: Mapping[str, Any]) -> Iterator[str]:
    """Sentences on what `Folds.about` records."""
    if about["groups"] != "none":
        source = (
            "which keep the data's own groups whole"
            if about["groups"] == "given"
            else "inferred from how alike they look"
        )
        yield f"The {about['samples']:,} scored images are in {counted(about['scored_groups'], 'group')}, {source}."
        yield f"{about['cut'] or 'None'} had others of their group among the training images."
    if left_out := about["left_out_as_seen"]:
        yield f"The encoder was trained on {counted(left_out, 'other image')} or their groups. Those aren't scored."
    if unscorable := about["unscorable"]:
        unit = "image" if about["groups"] == "none" else "group"
        yield f"A class of a single {unit} can't be learnt and tested. That leaves out {counted(unscorable, 'image')}."
    elif unscored := about["unscored_classes"]:
        yield f"There is no image to score in {unscored:,} of the classes."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
