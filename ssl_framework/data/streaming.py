"""An epoch's order for images that can only be read in sequence."""

from torch import Tensor

from ssl_framework.seeding import seeded_permutation

LANES = 8
WINDOW = 1024


def shuffled_shards(shard_of: Tensor, *position: int) -> Tensor:
    """All positions, shard by shard in a random order."""
    turns = seeded_permutation(int(shard_of.max()) + 1, *position)
    return turns[shard_of].argsort(stable=True)


def interleaved(stretch: Tensor, batch_size: int, shuffle_by: tuple[int, ...] | None) -> Tensor:
    """One rank's `stretch` of the stream, reordered so that its batches come from `LANES` runs of it in turn.

    A worker that makes every n-th batch then follows whole runs if n divides `LANES`, and the order is the same for any
    n. With `shuffle_by`, each run is shuffled within windows.
    """
    whole = len(stretch) // batch_size
    batches = stretch[: whole * batch_size].view(whole, batch_size)
    order = stretch.clone()
    for lane, run in enumerate(batches.tensor_split(LANES)):
        flat = run.flatten()
        if shuffle_by is not None:
            noise = seeded_permutation(len(flat), *shuffle_by, lane)
            flat = flat[noise[(noise // WINDOW).argsort(stable=True)]]
        order[: whole * batch_size].view(whole, batch_size)[lane::LANES] = flat.view_as(run)
    return order


def workers_for_lanes(workers: int) -> int:
    return max(n for n in range(workers + 1) if n == 0 or LANES % n == 0)
