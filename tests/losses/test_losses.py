import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ssl_framework import InputError, losses
from ssl_framework.types import Tokens
from tests.losses import reference

shapes = {"batch": st.integers(1, 7), "dim": st.integers(2, 6), "seed": st.integers(0, 1000)}
temperatures = st.floats(0.05, 2)

CALLS = {
    "relic": lambda a, b, c, d: losses.relic_loss(a, b, c, d, 0.1, 0.5),
    "nt_xent": lambda a, b, c, d: losses.nt_xent_loss(a, b, 0.1),
    "byol": lambda a, b, c, d: losses.byol_loss(a, b),
    "moco": lambda a, b, c, d: losses.moco_loss(a, b, c, 0.1),
    "amdim": lambda a, b, c, d: losses.amdim_loss(a, torch.stack([b, c], -1)[..., None]),
    "info_nce": lambda a, b, c, d: losses.info_nce_loss(a, b, 0.1),
    "curl": lambda a, b, c, d: losses.curl_loss(a, b, torch.eye(a.shape[1]).to(a).roll(1, 0), 0.1),
    "cpc": lambda a, b, c, d: losses.cpc_loss(*(torch.stack(z, -1)[..., None] for z in ([a, b], [c, d])), 1),
    "direction": lambda a, b, c, d: losses.direction_loss(a, b),
    "similarity": lambda a, b, c, d: losses.similarity_loss(a, b),
    "discriminator": lambda a, b, c, d: losses.discriminator_loss(a, b),
    "encoder_generator": lambda a, b, c, d: losses.encoder_generator_loss(a, b),
    "simsiam": lambda a, b, c, d: losses.simsiam_loss(a, b),
    "barlow_twins": lambda a, b, c, d: losses.barlow_twins_loss(a, b),
    "vicreg": lambda a, b, c, d: losses.vicreg_loss(a, b),
    "nnclr": lambda a, b, c, d: losses.nnclr_loss(b, a),
    "koleo": lambda a, b, c, d: losses.koleo_loss(a),
    "sigreg": lambda a, b, c, d: (torch.manual_seed(0), losses.sigreg_loss(a, 4))[1],
    "cross_view": lambda a, b, c, d: losses.cross_view_loss(losses.sinkhorn(c, 0.05)[None], torch.stack([b, a])),
    "mae": lambda a, b, c, d: losses.mae_loss(a, b),
    "ijepa": lambda a, b, c, d: losses.ijepa_loss(a, b),
    "gram": lambda a, b, c, d: losses.gram_loss(a[None], b[None]),
}


def draw(count, batch, dim, seed=0):
    return torch.randn(count, batch, dim, generator=torch.Generator().manual_seed(seed)) * 3


def close(value):
    return pytest.approx(value, rel=1e-4, abs=2e-5)


@given(**shapes, temperature=temperatures, alpha=st.floats(0, 5))
def test_relic_follows_its_formula(batch, dim, seed, temperature, alpha):
    z = draw(4, batch, dim, seed)
    assert losses.relic_loss(*z, temperature, alpha).item() == close(reference.relic(*z.tolist(), temperature, alpha))


@pytest.mark.parametrize("same_crop_pairs", [False, True])
def test_relic_with_a_small_crop(same_crop_pairs):
    online, target = draw(3, 5, 4), draw(2, 5, 4, seed=1)
    comparisons = {(0, 1): (1, 0), (1, 0): (0, 1), (2, 0): (1, 0), (2, 1): (0, 1)}
    if same_crop_pairs:
        comparisons |= {(0, 0): (1, 0), (1, 1): (0, 1)}
    terms = losses.relic_terms(list(online), list(target), 0.3, same_crop_pairs)
    assert [t.item() for t in terms] == close(
        list(reference.relic_crops(online.tolist(), target.tolist(), 0.3, comparisons))
    )


def test_relic_has_no_penalty_when_the_views_agree():
    online, target = draw(2, 6, 4)
    assert losses.relic_terms([online, online], [target, target], 0.2)[1] == 0


@given(**shapes, temperature=temperatures)
def test_nt_xent_follows_its_formula(batch, dim, seed, temperature):
    z = draw(2, batch, dim, seed)
    assert losses.nt_xent_loss(*z, temperature).item() == close(reference.nt_xent(*z.tolist(), temperature))


@given(**shapes)
def test_byol_follows_its_formula(batch, dim, seed):
    z = draw(2, batch, dim, seed)
    assert losses.byol_loss(*z).item() == close(reference.byol(*z.tolist()))


@given(**shapes, temperature=temperatures)
def test_moco_follows_its_formula(batch, dim, seed, temperature):
    (query, key), (queue,) = draw(2, batch, dim, seed), draw(1, 11, dim, seed + 1)
    expected = reference.moco(query.tolist(), key.tolist(), queue.tolist(), temperature)
    assert losses.moco_loss(query, key, queue, temperature).item() == close(expected)


@given(**shapes)
def test_amdim_follows_its_formula(batch, dim, seed):
    z = draw(7, batch, dim, seed)
    anchors, locations = z[0], z[1:].transpose(0, 1)
    maps = locations.mT.reshape(batch, dim, 2, 3)
    assert losses.amdim_loss(anchors, maps).item() == close(reference.amdim(anchors.tolist(), locations.tolist()))


@given(**shapes, temperature=temperatures)
def test_info_nce_and_curl_follow_their_formulae(batch, dim, seed, temperature):
    z, (weight,) = draw(2, batch, dim, seed), draw(1, dim, dim, seed + 1)
    assert losses.info_nce_loss(*z, temperature).item() == close(reference.info_nce(*z.tolist(), temperature))
    assert losses.curl_loss(*z, weight, 0.1).item() == close(reference.curl(*z.tolist(), weight.tolist(), 0.1))


@given(**shapes, offset=st.integers(1, 2))
def test_cpc_follows_its_formula(batch, dim, seed, offset):
    grids = draw(12, batch, dim, seed).view(2, batch, 3, 2, dim) / 3
    assert losses.cpc_loss(*grids.movedim(4, 2), offset).item() == close(reference.cpc(*grids.tolist(), offset))


@given(batch=shapes["batch"], seed=shapes["seed"])
def test_bigbigan_follows_its_formulae(batch, seed):
    scores = draw(2, batch, 3, seed)
    both = losses.discriminator_loss(*scores).item(), losses.encoder_generator_loss(*scores).item()
    assert both == close(reference.bigbigan(*scores.tolist()))


@pytest.mark.parametrize("name", ["relic", "nt_xent", "amdim", "cpc"])
def test_gradients_reach_every_argument_in_full(name):
    assert torch.autograd.gradcheck(lambda z: CALLS[name](*z), draw(4, 3, 4).double().requires_grad_())


@pytest.mark.parametrize("name", ["byol", "moco", "info_nce", "curl"])
def test_targets_take_no_gradient(name):
    z = draw(4, 3, 4).requires_grad_()
    CALLS[name](*z).backward()
    assert z.grad[0].all()
    assert not z.grad[1:].any()


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("scale", [0, 1e-6, 5e3])
@pytest.mark.parametrize("batch", [1, 4])
def test_finite_for_zero_and_huge_embeddings(name, dtype, scale, batch):
    z = (draw(4, batch, 8) * scale).to(dtype).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16 if dtype == torch.float32 else dtype):
        loss = CALLS[name](*z)
    assert loss.dtype == torch.float32
    assert loss.isfinite()
    if dtype != torch.float16:  # a gradient may overflow 16 bits, which is what the loss scaler is for
        assert torch.autograd.grad(loss, z)[0].isfinite().all()


@pytest.mark.parametrize("name", ["relic", "nt_xent", "byol", "moco", "info_nce"])
def test_only_directions_matter(name):
    z = draw(4, 5, 8)
    assert CALLS[name](*(z * 1e30)).item() == close(CALLS[name](*z).item())


@pytest.mark.parametrize("name", CALLS)
def test_autocast_changes_nothing(name):
    z = draw(4, 5, 8)
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = CALLS[name](*z)
    assert under_autocast == CALLS[name](*z)


@pytest.mark.parametrize("temperature", [0, -0.1, float("nan")])
def test_temperature_must_be_positive(temperature):
    with pytest.raises(InputError, match="temperature must be a positive number"):
        losses.nt_xent_loss(*draw(2, 3, 4), temperature)


@given(**shapes, temperature=temperatures)
def test_the_distillation_losses_follow_their_formulae(batch, dim, seed, temperature):
    z = draw(2, batch, dim, seed)
    assert losses.direction_loss(*z).item() == close(reference.direction(*z.tolist()))
    assert losses.similarity_loss(*z, temperature).item() == close(reference.similarity(*z.tolist(), temperature))


def test_the_patch_loss_resizes_the_students_grid_row_by_row():
    (student,), (teacher,) = draw(1, 8, 3), draw(1, 2, 3, seed=1)
    # Halving a 2 x 4 grid bilinearly averages each square of four cells.
    halved = [student[cells].mean(0).tolist() for cells in ([0, 1, 4, 5], [2, 3, 6, 7])]
    loss = losses.patch_loss(Tokens(None, student[None], (2, 4)), Tokens(None, teacher[None], (1, 2)))
    assert loss.item() == close(reference.direction(halved, teacher.tolist()))
