"""A regression where the amounts are skewed, or an image is odd."""

import torch

from ssl_framework.evaluation.heads.regressor import fit_regressor
from tests.evaluation.test_tasks import score


def test_an_odd_image_gets_an_amount_that_was_seen_and_an_interval_that_holds_it():
    x = torch.randn(200, 4)
    amounts = (x[:, 0] + 0.2 * torch.randn(200)).exp().double()
    head = fit_regressor(x, amounts, torch.arange(200))
    values, low, high = head(torch.tensor([[-30.0, 0, 0, 0], [30, 0, 0, 0]])).T
    assert head.kind.endswith("logarithm")
    assert values.tolist() == [amounts.min(), amounts.max()]
    assert ((low <= values) & (values <= high)).all()


def test_a_model_with_one_huge_error_is_not_said_to_be_perhaps_perfect():
    truth = torch.randn(100).double()
    guess = (truth + torch.randn(100)).index_fill(0, torch.tensor(0), 20)
    found = score("regress", guess[:, None].expand(-1, 3), truth)
    assert found.interval[0] < found.value < found.interval[1] < 0.3
    assert score("regress", truth[:, None].expand(-1, 3), truth).interval == [1, 1]
