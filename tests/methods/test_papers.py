"""Each method is wired, and set by default, as its paper says."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from ssl_framework import AMDIM, BYOL, Batch, MoCo, ReLIC, SimCLR
from ssl_framework.nn import SplitBatchNorm
from tests.helpers import fit, photos, tiny
from tests.losses import reference


def run(method):
    """The views and the method's output for them, with any target moved away from its online network."""
    for parameter in method.parameters():
        parameter.data.add_(0.05 * torch.randn_like(parameter))
    views = method.views(photos(6))
    return views, method.objective(Batch(None, torch.zeros(6), torch.arange(6), views=views))


def rows(*layers_then_views):
    *layers, views = layers_then_views
    return [nn.Sequential(*layers)(view).tolist() for view in views]


def widths(head):
    return [layer.out_features for layer in head if isinstance(layer, nn.Linear)]


@pytest.mark.parametrize("variant", ["relic", "relic-one-network"])
def test_relic(variant):
    m = tiny(variant, alpha=2.0, temperature=0.3)
    views, output = run(m)
    online = rows(m.backbone, m.projector, m.predictor, views)
    target = rows(m.target, views) if m.target else online
    assert output.loss.item() == pytest.approx(reference.relic(*online, *target, 0.3, 2.0), rel=1e-4)
    assert output.terms["contrastive"].item() == pytest.approx(reference.relic(*online, *target, 0.3, 0), rel=1e-4)
    assert output.loss == output.terms["contrastive"] + 2 * output.terms["invariance"]


@pytest.mark.parametrize("rho", [0, 0.8, 4])
def test_relic_with_the_euclidean_penalty(rho):
    m = tiny("relic-euclidean", alpha=2.0, rho=rho, image_size=32)
    (*views, unaugmented), output = run(m)
    assert torch.equal(unaugmented, photos(6) / 255)
    original, *projections = rows(m.backbone, m.projector, [unaugmented, *views])
    contrastive = reference.relic(*rows(m.backbone, m.projector, m.predictor, views), *rows(m.target, views), 0.2, 0)
    penalty = reference.euclidean(original, projections, rho)
    assert (penalty > 0) == (rho < 4)
    assert output.loss.item() == pytest.approx(contrastive + 2 * penalty, rel=1e-4)


def test_relic_shows_small_crops_to_the_online_network_alone():
    method, sides = tiny("relic-multi-crop", views={"crop_scale": [0.3, 1]}), []
    method.target.register_forward_pre_hook(lambda _, inputs: sides.append(inputs[0].shape[-1]))
    views, _ = run(method)
    assert ([view.shape[-1] for view in views], sides) == ([16, 16, 16, 8, 8], [16, 16, 16])
    assert [view.crop_scale[1] for view in method.views] == [1, 1, 1, 0.14, 0.14]


def test_simclr():
    m = tiny("simclr", temperature=0.5)
    views, output = run(m)
    (z,) = rows(m.backbone, m.projector, [torch.cat(views)])
    assert output.loss.item() == pytest.approx(reference.nt_xent(z[:6], z[6:], 0.5), rel=1e-4)


def test_byol():
    m = tiny("byol")
    views, output = run(m)
    (pa, pb), (za, zb) = rows(m.backbone, m.projector, m.predictor, views), rows(m.target, views)
    assert output.loss.item() == pytest.approx(reference.byol(pa, zb) + reference.byol(pb, za), rel=1e-4)


@pytest.mark.parametrize("symmetric", [False, True])
def test_moco_scores_against_the_queue_before_adding_to_it(symmetric):
    m = tiny("moco-v2", bn_splits=1, symmetric=symmetric)
    queue = m.queue.vectors.tolist()
    views, output = run(m)
    (qa, qb), (ka, kb) = rows(m.backbone, m.projector, views), rows(m.target, views)
    expected = reference.moco(qa, kb, queue, 0.2) + symmetric * reference.moco(qb, ka, queue, 0.2)
    assert output.loss.item() == pytest.approx(expected, rel=1e-4)
    keys = nn.functional.normalize(torch.tensor(kb + ka if symmetric else kb))
    torch.testing.assert_close(m.queue.vectors[-len(keys) :], keys)


def test_moco_normalises_keys_in_other_groups_than_their_queries():
    method, seen = tiny("moco-v1"), []
    method.target.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    views, _ = run(method)
    order = [next(i for i in range(6) if torch.equal(image, views[1][i])) for image in seen[0]]
    assert sorted(order) == list(range(6)) != order
    unshuffled = nn.functional.normalize(deepcopy(method.target)(views[1]))
    assert not torch.allclose(method.queue.vectors[-6:], unshuffled, atol=1e-3)
    norms = [module for module in method.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    assert {(type(norm), norm.splits) for norm in norms} == {(SplitBatchNorm, 2)}


def test_moco_points_out_a_queue_longer_than_the_data(capsys):
    fit(tiny("moco-v1", queue_size=33))
    assert "Lower queue_size" in capsys.readouterr().err


def test_amdim(monkeypatch):
    m = tiny("amdim")
    monkeypatch.setattr(torch, "randint", lambda high, shape, device: torch.full(shape, 7))
    views, output = run(m)
    ones, (sevens, fives) = m.backbone.forward_maps(torch.cat(views))
    ones, fives, sevens = ones.tolist(), *(x.flatten(2).mT.tolist() for x in (m.head_5(fives), m.head_7(sevens)))
    total = 0
    for this, other in ((slice(6), slice(6, 12)), (slice(6, 12), slice(6))):
        total += reference.amdim(ones[this], fives[other]) + reference.amdim(ones[this], sevens[other])
        total += reference.amdim([image[7] for image in fives[this]], fives[other])
    assert output.loss.item() == pytest.approx(total / 2, rel=1e-4)


@pytest.mark.parametrize(
    "backbone", ["resnet18", "timm/test_vit", "timm/convnext_atto", "torchvision/mobilenet_v3_small"]
)
def test_amdim_gives_every_parameter_of_other_backbones_a_gradient(backbone):
    method = AMDIM(backbone, dim=8, image_size=64)
    run(method)[1].loss.backward()
    assert [name for name, parameter in method.named_parameters() if parameter.grad is None] == []


@pytest.mark.parametrize(
    ("method", "arguments", "head", "optimization"),
    [
        (ReLIC, {}, [4096, 256], ("lars", 0.2, 1.5e-6, 10)),
        (ReLIC, {"target_network": False}, [4096, 2048, 1024, 512, 128], ("lars", 0.3, 1.5e-6, 10)),
        (SimCLR, {}, [2048, 128], ("lars", 0.3, 1e-6, 10)),
        (SimCLR, {"head_layers": 1}, [128], ("lars", 0.3, 1e-6, 10)),
        (BYOL, {}, [4096, 256], ("lars", 0.2, 1.5e-6, 10)),
        (MoCo, {"version": 1}, [128], ("sgd", 0.03, 1e-4, 0)),
        (MoCo, {}, [2048, 128], ("sgd", 0.03, 1e-4, 0)),
    ],
)
def test_defaults(method, arguments, head, optimization):
    with torch.device("meta"):
        m = method(**arguments)
    o = m.optimization
    assert (m.backbone.dim, [view.size for view in m.views], widths(m.projector)) == (2048, [224, 224], head)
    assert (o.optimizer, o.lr, o.weight_decay, o.warmup_epochs) == optimization


@pytest.mark.parametrize(
    ("variant", "changes", "crop", "strength", "blur", "solarize"),
    [
        ("simclr", {}, (0.08, 1), (0.8, 0.8, 0.8, 0.2), [0.5, 0.5], [0, 0]),
        ("byol", {}, (0.08, 1), (0.4, 0.4, 0.2, 0.1), [1, 0.1], [0, 0.2]),
        ("relic", {}, (0.08, 1), (0.4, 0.4, 0.2, 0.1), [1, 0.1], [0, 0.2]),
        ("moco-v1", {}, (0.2, 1), (0.4, 0.4, 0.4, 0.4), [0, 0], [0, 0]),
        ("moco-v2", {}, (0.2, 1), (0.4, 0.4, 0.4, 0.1), [0.5, 0.5], [0, 0]),
        ("amdim", {}, None, (0.4, 0.4, 0.4, 0.2), [0, 0], [0, 0]),
        ("amdim-cnn", {"image_size": 128}, (0.3, 1), (0.4, 0.4, 0.4, 0.1), [0, 0], [0, 0]),
    ],
)
def test_default_views(variant, changes, crop, strength, blur, solarize):
    views = tiny(variant, **changes).views
    assert {(view.crop_scale, view.jitter_strength) for view in views} == {(crop, strength)}
    assert ([view.blur for view in views], [view.solarize for view in views]) == (blur, solarize)
