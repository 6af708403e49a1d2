import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ssl_framework import InputError
from ssl_framework.augment import BlockMasking, TargetMasking, random_patches
from tests.augment.test_pipeline import CallCounter

grids = st.tuples(st.integers(2, 16), st.integers(3, 16))


@given(grids, st.floats(0, 1))
def test_random_patches_partition_each_image(grid, share):
    keep, hidden = random_patches(3, grid, share, "cpu")
    assert min(keep.shape[1], hidden.shape[1]) >= 1
    assert torch.cat([keep, hidden], 1).sort().values.tolist() == [list(range(grid[0] * grid[1]))] * 3


@given(grids, st.integers(1, 20))
def test_a_block_mask_knows_its_hidden_patches(grid, count):
    mask = BlockMasking(grid)(torch.empty(count))
    assert mask.positions.tolist() == mask.hidden.flatten().nonzero()[:, 0].tolist()
    assert int(mask.hidden.any(1).sum()) == max(1, round(count / 2))
    assert mask.weights.sum().item() == pytest.approx(mask.hidden.any(1).float().mean().item(), rel=1e-5)


def test_block_masks_spread_over_their_shares_and_hang_together():
    hidden = BlockMasking((14, 14), probability=1)(torch.empty(400)).hidden.view(-1, 14, 14).float()
    shares = hidden.mean((1, 2))
    assert [shares.min(), shares.mean(), shares.max()] == pytest.approx([0.1, 0.3, 0.5], abs=0.01)
    assert (hidden[:, :, 1:] * hidden[:, :, :-1]).sum() / hidden[:, :, :-1].sum() > 0.75  # scattered patches give 0.35
    assert hidden.mean(0).min() > 0


@given(grids, st.integers(0, 1000))
def test_targets_are_rectangles_that_the_context_never_touches(grid, seed):
    torch.manual_seed(seed)
    contexts, targets = TargetMasking(grid)(torch.empty(5))
    for context, blocks in zip(contexts.tolist(), targets, strict=True):
        assert context
        assert len(set(context) - set(blocks.flatten().tolist())) == len(context)
        for block in blocks:
            rows, columns = block // grid[1], block % grid[1]
            assert (
                (rows.max() - rows.min() + 1) * (columns.max() - columns.min() + 1) == len(block.unique()) == len(block)
            )


def test_every_patch_is_a_target_and_a_context_at_times():
    context, targets = TargetMasking((8, 8))(torch.empty(500))
    assert len(context.unique()) == len(targets.unique()) == 64
    with pytest.raises(InputError, match="smaller patch_size"):
        TargetMasking((2, 2))


@pytest.mark.parametrize("masking", [BlockMasking((6, 6)), TargetMasking((6, 6))])
def test_there_is_no_loop_over_samples(masking):
    counts = []
    for count in (4, 64):
        with CallCounter() as counter:
            masking(torch.empty(count))
        counts.append(counter.calls)
    assert counts[0] == counts[1]
