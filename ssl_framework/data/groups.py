"""Which images belong together, as photos of one part or frames of one video do. docs/explanation/groups.md has why."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.console import announce, progress
from ssl_framework.data.identity import digest_of
from ssl_framework.data.inspection import has_pixels
from ssl_framework.data.sketches import Sketches
from ssl_framework.data.splits import Split
from ssl_framework.seeding import seeded_permutation
from ssl_framework.types import CPU, NO_GROUP, UNLABELLED

MAX_SKETCHED = 20_000
"""Among more images, only features and exact copies link them. Decoding them all once more would take too long."""

_MIN_ROWS, _SAMPLED, _AT_ONCE = 12, 2000, 2**22
_AXES, _WHITENED = 192, 128
_TILE, _ROUNDING = 1024, 1e-3  # rows; a share of a squared length
_NEIGHBOUR = 50
_BY_CHANCE = 0.02  # links for each image, if the images are unrelated
_BURST = 0.3  # as a share of the mean distance
_COPY, _SURE, _WELL_WITHIN = 0.5, 0.65, 0.8  # lengths of links
_AT_THE_EDGE, _NEARLY_ALL = 0.45, 2 / 3  # shares of the rows
_MAX_LINKS = 16
_LARGEST, _MOST_OF_A_CLASS, _MOSTLY_CUT = 1 / 3, 2 / 3, 0.5
_LOOKING = "Looking for groups"
_MISSING = {"", "none", "nan", "na", "n/a", "null", "unknown"}


class Rule(NamedTuple):
    """How near two images must be in a space.

    Attributes:
        share: Of the distance from each to its `_NEIGHBOUR`th neighbour, at most.
        dimensions: The share of the space's dimensions that counts near a point. Whitening makes it seem to have more.
    """

    is_whitened: bool
    share: float
    dimensions: float


_PLAIN, _WHITE, _COPIES = Rule(False, 0.55, 1), Rule(True, 0.7, 0.7), Rule(False, 0.2, 1)


class Links(NamedTuple):
    """(2, links) rows, and each link's distance as a share of the largest that would still link them."""

    ends: Tensor
    lengths: Tensor

    @classmethod
    def join(cls, parts: Iterable["Links"]) -> "Links":
        ends, lengths = zip((torch.empty(2, 0, dtype=torch.long), torch.empty(0)), *parts, strict=True)
        return cls(torch.cat(ends, 1), torch.cat(lengths))

    def within(self, length: float) -> "Links":
        return Links(self.ends[:, self.lengths < length], self.lengths[self.lengths < length])


class Space:
    """Points for the images, each with a radius within which an unrelated image seldom lies.

    It computes on the device of the points, and gives its links on the CPU.
    """

    def __init__(self, points: Tensor, sample: Tensor, rule: Rule) -> None:
        self.points, self.squares, self.sample = points, points.square().sum(1), points[sample]
        variances = torch.linalg.eigvalsh(self.sample.T.double().cov().view(points.shape[1], -1))
        dimensions = rule.dimensions * (variances.sum() ** 2 / variances.square().sum()).nan_to_num(1).item()
        self.rank = min(_NEIGHBOUR, len(sample) // 2)
        # In d dimensions, a share t of a radius holds t^d of the points. So with few dimensions, t must be small.
        self.share = min(rule.share, (_BY_CHANCE * len(sample) / (self.rank * len(points))) ** (1 / dimensions))
        self._radii = torch.full_like(self.squares, torch.nan)

    def radii(self, rows: Tensor) -> Tensor:
        """Each is measured when it is first needed."""
        for chunk in rows[self._radii[rows].isnan()].unique().split(_AT_ONCE // len(self.sample)):
            distances = torch.cdist(self.points[chunk], self.sample)
            nearest = distances.topk(self.rank + 1, largest=False, sorted=False).values
            radii, burst = self.share * nearest.amax(1), _BURST * distances.mean(1, keepdim=True)
            # A long burst fills that whole neighbourhood. It shows as a crowd with empty space around it.
            (crowded,) = (2 * (nearest < burst).sum(1) > self.rank).nonzero(as_tuple=True)
            distances, burst = distances[crowded], burst[crowded]
            crowd, around = (distances < burst).sum(1), (distances < 2 * burst).sum(1)
            radii[crowded] = radii[crowded].maximum(burst[:, 0] * (around <= 1.1 * crowd))
            self._radii[chunk] = radii
        return self._radii[rows]

    def links(self, rows: Tensor, candidates: Tensor | None) -> Iterator[Links]:
        """The links of `rows` to any other row, or only to their `candidates`."""
        rows = rows.to(self.points.device)
        if candidates is None:
            rows, width = self._with_company(rows), len(self.points)
        else:
            candidates, width = candidates.to(rows.device), candidates.shape[1] * self.points.shape[1]
        for chunk in progress(rows.split(max(64, _AT_ONCE // max(1, width))), _LOOKING):
            others = self._nearest(chunk) if candidates is None else candidates[chunk]
            distances = (self.points[others] - self.points[chunk, None]).norm(dim=2)
            lengths = distances / torch.minimum(self.radii(others), self.radii(chunk)[:, None])
            row, place = ((lengths < 1) & (others != chunk[:, None])).nonzero().T
            yield Links(torch.stack([chunk[row], others[row, place]]).cpu(), lengths[row, place].float().cpu())

    def _with_company(self, rows: Tensor) -> Tensor:
        """Those of `rows` that may have another within their radius. It measures each pair once, in float32."""
        order = torch.cat(
            [rows, torch.ones_like(self.squares, dtype=torch.bool).index_fill(0, rows, False).nonzero()[:, 0]]
        )
        points, squares = self.points[order].float(), self.squares[order, None].float()
        points, least = (
            torch.cat([points, squares, torch.ones_like(squares)], 1),
            torch.full_like(squares[:, 0], torch.inf),
        )
        side = _TILE * (4 if points.is_cuda else 1)
        for start in progress(range(0, len(rows), side), _LOOKING):
            own = slice(start, min(start + side, len(rows)))
            queries = torch.cat([-2 * points[own, :-2], points[own, -2:].flip(1)], 1)
            for first in range(start, len(points), side):
                others = slice(first, first + side)
                squared = queries @ points[others].T
                if first == start:
                    squared.diagonal().fill_(torch.inf)
                least[own].clamp_(max=squared.amin(1))
                least[others].clamp_(max=squared.amin(0))
        reach = self.radii(rows).square()
        return rows[least[: len(rows)] < reach + _ROUNDING * (reach + self.squares[rows])]

    def _nearest(self, rows: Tensor) -> Tensor:
        farther = torch.addmm(self.squares, self.points[rows], self.points.T, alpha=-2).scatter_(
            1, rows[:, None], torch.inf
        )
        return farther.topk(min(_MAX_LINKS, len(self.points)), largest=False).indices


def spaces_of(
    parts: Sequence[Tensor], rules: Sequence[Rule] = (_PLAIN, _WHITE), device: torch.device = CPU
) -> list[Space]:
    """The principal components of the rows of `parts`: a space for each of the `rules`.

    A class takes up a few strong components, and what tells one object from the next is spread over the weak ones.
    Whitening thus brings shots of one object together, and leaves other members of its class apart.
    """
    if (count := sum(map(len, parts))) < _MIN_ROWS or not parts[0].shape[1]:
        return []
    sample = seeded_permutation(count, 0)[:_SAMPLED].sort().values
    are_drawn = torch.zeros(count, dtype=torch.bool).index_fill(0, sample, True).split(list(map(len, parts)))
    values = torch.cat([part[rows].to(device) for part, rows in zip(parts, are_drawn, strict=True)]).double()
    mean = values.mean(0)
    if not (scale := (values - mean).abs().max()) > 0:  # a collapsed encoder says nothing of the images
        return []
    values = (values - mean) / scale
    is_wide = len(values) < len(mean)
    variances, axes = torch.linalg.eigh(values @ values.T if is_wide else values.T @ values)
    kept = (variances > 1e-9 * variances[-1]).nonzero()[-_AXES:, 0].flip(0)
    variances, axes = variances[kept], F.normalize(values.T @ axes[:, kept] if is_wide else axes[:, kept], dim=0)
    chunks = (chunk for part in parts for chunk in part.split(_SAMPLED))
    axes = axes.to(torch.promote_types(parts[0].dtype, torch.float32))
    points = torch.cat([((chunk.to(device) - mean) / scale).to(axes) @ axes for chunk in chunks])
    # Whitening as many components as there are images would make all distances equal.
    floor = variances[min(_WHITENED, len(sample) // 5, len(variances) - 1)]
    whitened = F.normalize(points * variances.clamp(min=floor).rsqrt().to(points))
    return [Space(whitened if rule.is_whitened else points, sample, rule) for rule in rules[: len(kept)]]


def named_groups(names: Iterable[object]) -> Tensor | None:
    """`Split.groups` for the cells of a column, or None if all are empty. Two tables that name one group share it."""
    cells = (re.sub(r"^(\d+)\.0$", r"\1", str(name).strip()) for name in names)  # as pandas writes a column with gaps
    groups = [NO_GROUP if cell.lower() in _MISSING else digest_of(cell) for cell in cells]
    return torch.tensor(groups) if any(groups) else None


def sketches_of(splits: Sequence[Split]) -> Sketches | None:
    """None if the images are too many, or aren't there."""
    is_worth_it = 0 < sum(map(len, splits)) <= MAX_SKETCHED and all(map(has_pixels, splits))
    return Sketches.of(splits) if is_worth_it else None


def groups_by_pixels(splits: Sequence[Split], around: Tensor | None = None) -> Tensor:
    """The groups of the images of `splits`, or at least of those that `around` marks, without an encoder."""
    labels, given = (torch.cat([split.column(name) for split in splits]) for name in ("labels", "groups"))
    return groups_of(labels, given, sketches=sketches_of(splits), around=around)


def groups_of(
    labels: Tensor,
    given: Tensor,
    features: Sequence[Sequence[Tensor]] = (),
    sketches: Sketches | None = None,
    around: Tensor | None = None,
    candidates: Tensor | None = None,
    device: torch.device = CPU,
) -> Tensor:
    """`find_groups` by the images' `sketches`, and by each encoder's `features`, which may come in pieces.

    Args:
        around: A mask of the rows whose groups are wanted. Other rows may be left alone. By default all.
        candidates: (N, k) rows to which each may be linked, where a search of all pairs would take too long.
        device: Where to search. It must have float64.
    """
    spaces = [space for parts in features for space in spaces_of(parts, device=device)]
    spaces += _spaces_of_pixels(sketches, device) if sketches else []
    links = _search(spaces, torch.ones_like(labels, dtype=torch.bool) if around is None else around, candidates)
    copies = sketches.digests if sketches else None
    groups = find_groups(labels, given, links, copies)
    if (given == NO_GROUP).all():
        return groups
    # A column may number the shots of an object, and not the objects.
    alike = find_groups(labels, torch.zeros_like(given), links, copies)
    is_cut = with_their_groups(groups != groups[alike], alike)
    if is_cut[slice(None) if around is None else around].float().mean() <= _MOSTLY_CUT:
        return groups
    joined = components(len(labels), torch.cat([pairs_within(each + 1) for each in (groups, alike)], 1))
    can_join = joined.bincount().max() <= _LARGEST * len(labels)
    outcome = "so those are joined" if can_join else "so inferred groups are used in their place"
    announce(f"Many images look like repeated shots of images in other groups of the data, {outcome}.")
    return joined if can_join else alike


def _spaces_of_pixels(sketches: Sketches, device: torch.device) -> list[Space]:
    """Two spaces that ignore the exposure, and one in which a turned or flipped copy lies at its original.

    They are in float64, so that every rank of a run draws the same split from them, however it rounds.
    """
    grey = sketches.grey(slice(None)).flatten(1).double()
    turned = spaces_of([sketches.outlines().double()], [_COPIES], device)
    return spaces_of([F.normalize(grey - grey.mean(1, keepdim=True), eps=1)], device=device) + turned


def find_groups(labels: Tensor, given: Tensor, links: Links | None = None, copies: Tensor | None = None) -> Tensor:
    """Each row's group, named by its first row.

    Args:
        labels: They only serve to notice that a group is really a class.
        given: The groups that the source gives. The `links` between two rows that both have one don't count.
        copies: A number that copies share, or 0.
    """
    count, (ends, lengths) = len(labels), links or Links.join([])
    sure = torch.cat([pairs_within(each) for each in (given, copies) if each is not None], 1)
    is_open = (given[ends] == NO_GROUP).any(0)
    ends, lengths, limit = ends[:, is_open], lengths[is_open], 1.0
    while True:
        groups = components(count, torch.cat([sure, ends], 1))
        limit *= 0.9
        is_chain = (groups.bincount()[groups[ends[0]]] > _LARGEST * count) & ((lengths > limit) | (limit < 0.1))
        is_cut = is_chain | _are_classes(groups, labels)[ends[0]]
        if not is_cut.any() and (limit < 0.1 or not len(lengths) or groups.bincount().max() <= _LARGEST * count):
            return groups
        ends, lengths = ends[:, ~is_cut], lengths[~is_cut]


def _search(spaces: Sequence[Space], wanted: Tensor, candidates: Tensor | None) -> Links:
    """The links of the `wanted` rows, then those of the rows that they lead to, and so on."""
    found, is_done, limits = list[Links](), torch.zeros_like(wanted), dict[Space, float]()
    while len(rows := (wanted & ~is_done).nonzero()[:, 0]):
        is_done[rows] = True
        for space in spaces:
            links = Links.join(space.links(rows, candidates))
            found.append(links.within(limits.setdefault(space, _trusted_length(links, len(rows)))))
        wanted = wanted.index_fill(0, Links.join(found).ends[1], True)
    return Links.join(found)


def _trusted_length(links: Links, searched: int) -> float:
    """Real groups lie well within the radius. Links that crowd at its edge are just the nearest of unrelated images."""
    copies, well_within, linked = (len(links.within(length).ends[0].unique()) for length in (_COPY, _WELL_WITHIN, 1))
    well_within, linked, searched = (count - copies for count in (well_within, linked, searched))
    are_real = well_within > _AT_THE_EDGE * linked + linked**0.5 / 2 or linked > _NEARLY_ALL * searched
    return 1 if are_real else _SURE


def _are_classes(groups: Tensor, labels: Tensor) -> Tensor:
    """Which rows' groups are really classes, such as a product: they hold most of one, and are large or usual."""
    known = labels != UNLABELLED
    owners, classes, sizes = _pairs_of(groups[known], labels[known])
    class_sizes = labels[known].bincount()
    is_most = (sizes > 1) & (sizes > _MOST_OF_A_CLASS * class_sizes[classes])
    is_usual = 3 * sizes[is_most].sum() > known.sum()
    return torch.isin(groups, owners[is_most & (is_usual | (sizes > _NEIGHBOUR))])


def pairs_within(kinds: Tensor) -> Tensor:
    """(2, pairs) that chain together the rows of each kind but 0."""
    ordered, order = kinds.sort(stable=True)
    return torch.stack([order[:-1], order[1:]])[:, (ordered.diff() == 0) & (ordered[1:] != 0)]


def components(count: int, pairs: Tensor) -> Tensor:
    """The connected components of (2, pairs) rows, each named by its first row."""
    groups, sources, targets = torch.arange(count), pairs.flatten(), pairs.flip(0).flatten()
    while not torch.equal(lowered := groups.scatter_reduce(0, targets, groups[sources], "amin"), groups):
        groups = lowered[lowered]
    return groups


def with_their_groups(rows: Tensor, groups: Tensor) -> Tensor:
    """A mask of the `rows`, and of all others of their groups."""
    return torch.isin(groups, groups[rows])


def grouped_share(groups: Tensor) -> float:
    """The share of the rows that aren't alone in their group."""
    return (groups.bincount()[groups] > 1).float().mean().item()


def groups_in_class(labels: Tensor, groups: Tensor) -> Tensor:
    """For each row, how many groups its class has."""
    classes = labels.unique(return_inverse=True)[1]
    return _pairs_of(classes, groups)[0].bincount()[classes]


def can_keep_apart(labels: Tensor, groups: Tensor) -> bool:
    """Whether enough classes have two groups for a classifier to be tested on groups that it hasn't learnt from."""
    labels, groups = labels[labels != UNLABELLED], groups[labels != UNLABELLED]
    return len(labels[groups_in_class(labels, groups) > 1].unique()) >= min(2, len(labels.unique()))


def _pairs_of(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct pairs of two columns of numbers from 0 on, and how often each occurs."""
    base = int(b.max()) + 1 if len(b) else 1
    pairs, counts = (a * base + b).unique(return_counts=True)
    return pairs // base, pairs % base, counts
