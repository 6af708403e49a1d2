"""What the pixels of a source's masks mean: class numbers, black and white, or a colour for each class."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from ssl_framework.data.masks.base import IGNORED, TWO_CLASSES
from ssl_framework.data.masks.class_lists import ClassList
from ssl_framework.data.masks.pictures import GREY, WHITE, Survey, bands_of, name_of, read_picture
from ssl_framework.errors import InputError

_VOID = 0xE0E0C0  # the colour of 255 in Pascal VOC's palette
_FLAT = 0.25  # the least share of a class's pixels that lie inside its areas
_NOISE = 24  # how far compression moves a colour
_REACH = 4  # how far a blurred pixel lies from a pure one, at the most


@dataclass(frozen=True)
class Numbers:
    classes: list[str]
    are_indices: bool  # into a palette, and not its shades of grey
    how: str = "class numbers, with 255 ignored"

    def read(self, file: str) -> np.ndarray:
        values, colours = read_picture(file)
        return values & 255 if colours is None else values if self.are_indices else (colours & 255)[values]


@dataclass(frozen=True)
class BlackAndWhite:
    classes: list[str]
    how: str = "black and white, with the foreground from 128 up"

    def read(self, file: str) -> np.ndarray:
        values, colours = read_picture(file)
        return values >> 8 & 255 >= 128 if colours is None else (colours >> 8 & 255 >= 128)[values]


@dataclass(frozen=True)
class Colours:
    classes: list[str]
    numbers: dict[int, int]
    how: str

    def read(self, file: str) -> np.ndarray:
        values, colours = read_picture(file)
        if colours is None:
            colours, values = np.unique(values, return_inverse=True)
        known, bands = bands_of(np.array(list(self.numbers))), bands_of(colours)
        distances = np.stack([np.abs(bands - each).max(1) for each in known])
        places = np.where(distances.min(0) <= _NOISE, distances.argmin(0), -1)[values]
        # A blend of two colours may look most like a third, so it takes the nearest of those around it.
        rows, columns = np.nonzero(places < 0)
        around, blends, best = (
            np.pad(places, _REACH, constant_values=-1),
            values[rows, columns],
            np.full(len(rows), 256),
        )
        for down, right in product(range(2 * _REACH + 1), repeat=2):
            place = around[rows + down, columns + right]
            is_better = (place >= 0) & ((distance := distances[place, blends]) < best)
            places[rows[is_better], columns[is_better]], best[is_better] = place[is_better], distance[is_better]
        if (places < 0).any():
            raise _unknown(file, int(colours[values[places < 0][0]]), None)
        return np.array(list(self.numbers.values()))[places]


Encoding = Numbers | BlackAndWhite | Colours


def encoding_of(survey: Survey, listed: ClassList | None) -> Encoding:
    colours, palette = set(survey.pixels), dict(survey.palette or ())
    slack = _NOISE if survey.jpeg else 0
    is_grey = bool(np.ptp(bands_of(np.array(list(colours))), axis=1).max() <= slack)
    if listed and listed.colours and (not is_grey or colours <= listed.colours.keys()):
        return _by_colour(survey, listed)
    if is_grey and _are_two_tones(survey):
        names = list(listed.names.values()) if listed and len(listed.names) <= 2 else []
        return BlackAndWhite(
            listed.classes if listed and len(names) == 2 else [TWO_CLASSES[0], *(names or TWO_CLASSES[1:])]
        )
    if survey.jpeg and is_grey:
        raise InputError(f"The mask {survey.jpeg} is a JPEG, which changes class numbers. Export the masks as PNG.")
    # An optimiser gives each file a palette of its own, and then only the colours mean anything.
    if palette and len(palette) == len(survey.palette or ()):
        return Numbers(_numbered({number: survey.first[colour] for number, colour in palette.items()}, listed), True)
    if is_grey and not _is_blurred(survey) and not _are_shades(sorted(colour // GREY for colour in colours), listed):
        return Numbers(_numbered({colour // GREY: file for colour, file in survey.first.items()}, listed), False)
    return _by_colour(survey, listed)


def _are_two_tones(survey: Survey) -> bool:
    """Whether there is only black and white, apart from soft edges and the noise of compression."""
    if not (others := survey.pixels.keys() - {0, WHITE}):
        return True
    between = [colour for colour in others if 1 < colour >> 16 < 254]
    is_soft = len(others) > 2 and max(others) >= 128 * GREY and survey.flat_share(*between) < 0.5
    return is_soft or (bool(survey.jpeg) and not between and max(survey.pixels) >= 128 * GREY)


def _are_shades(values: list[int], listed: ClassList | None) -> bool:
    """Whether grey values were chosen to be seen, as 0, 128 and 255 are, and so aren't class numbers."""
    if listed and set(values) <= {IGNORED, *listed.names} and IGNORED not in listed.names:
        return False
    is_even = 2 < len(values) < 32 and np.allclose(values, np.linspace(0, 255, len(values)), atol=3)
    return values[0] == 0 and (is_even or (len(values) == 2 and values[1] >= 32))


def _is_blurred(survey: Survey) -> bool:
    """A thin class has no area either, but blurring makes more colours than there are classes."""
    thin = [colour for colour in survey.pixels if survey.flat_share(colour) < _FLAT]
    may_be_blends = any(colour % GREY or 32 * GREY <= colour < WHITE for colour in thin)  # unlike small class numbers
    return bool(survey.jpeg) or (2 * len(thin) > len(survey.pixels) and may_be_blends)


def _numbered(first_files: dict[int, str], listed: ClassList | None) -> list[str]:
    numbers = sorted(first_files.keys() - {IGNORED})
    if not listed:
        return [str(n) for n in range(numbers[-1] + 1)] if numbers[-1:] > [1] else list(TWO_CLASSES)
    if unknown := [number for number in numbers if number and number not in listed.names]:
        fix = "Add its class, or correct the mask. The classes count from 0, which includes any background."
        raise InputError(
            f"The mask {first_files[unknown[0]]} has the value {unknown[0]}, but {listed.file} doesn't. {fix}"
        )
    return listed.classes


def _by_colour(survey: Survey, listed: ClassList | None) -> Colours:
    is_blurred, pure = _is_blurred(survey), list[int]()
    for colour, _ in survey.pixels.most_common():
        if not is_blurred or (survey.flat_share(colour) >= _FLAT and not _is_near(colour, pure)):
            pure.append(colour)
    how = "a colour for each class" + ", with blurred pixels going to the nearest" * is_blurred
    if listed and listed.colours:
        numbers = {_VOID: IGNORED} | listed.colours if _VOID in pure else listed.colours
        for colour in pure:
            if not (_is_near(colour, list(numbers)) if is_blurred else colour in numbers):
                raise _unknown(survey.first[colour], colour, listed)
        return Colours(listed.classes, numbers, how)
    if not pure or (len(pure) > IGNORED and not is_blurred):
        raise _unknown(survey.first[colour := min(survey.pixels, key=survey.pixels.__getitem__)], colour, None)
    shown = sorted(set(pure) - {_VOID})
    shown = shown if len(shown) > 1 else sorted({0, *shown}) if any(shown) else [0, WHITE]
    classes = list(TWO_CLASSES) if len(shown) == 2 and _is_near(shown[0], [0]) else list(map(name_of, shown))
    # Names without colours can be matched to shades of grey, which have an order.
    if (
        listed
        and len(listed.names) == len(shown)
        and (classes == list(TWO_CLASSES) or not any(c % GREY for c in shown))
    ):
        classes = [listed.names[number] for number in sorted(listed.names)]
    numbers = {colour: number for number, colour in enumerate(shown)}
    return Colours(classes, numbers | ({_VOID: IGNORED} if _VOID in pure else {}), how)


def _is_near(colour: int, others: list[int]) -> bool:
    differences = bands_of(np.array(others, int)) - bands_of(np.array(colour))
    return bool((np.abs(differences).max(1) <= _NOISE).any())


def _unknown(file: str, colour: int, listed: ClassList | None) -> InputError:
    fix = f"Add it to {listed.file}, or correct the mask." if listed else "Export the masks as PNG, without smoothing."
    return InputError(f"The mask {file} has the unknown colour {tuple(colour.to_bytes(3))}. {fix}")
