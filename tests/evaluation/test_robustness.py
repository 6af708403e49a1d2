import pytest

from ssl_framework.data.corruptions import ALL, SEVERITIES, TEST, VALIDATION
from ssl_framework.evaluation.robustness import ALEXNET, Errors, summarize

# The ReLIC appendix's Table 7: relative CE for each corruption, and their mean.
TABLE_7 = {
    "SimCLR": ([88, 92.7, 106.6, 122.2, 139.6, 140.5, 139.4, 96.9, 91.6, 59.9, 74.8, 36.7, 181.5, 158.3, 149.8], 111.9),
    "ReLIC": ([67.3, 73.1, 84.8, 96.1, 128.7, 123, 123.1, 79.3, 74.4, 38.9, 33.4, 24.6, 157.5, 112, 99.8], 87.7),
    "BYOL": ([72.5, 77.2, 86.7, 93, 132, 120, 122.5, 89.7, 80.2, 36.6, 41.5, 37.8, 155, 97.6, 108.4], 90.0),
    "ReLIC-t": ([69.1, 73, 79.2, 90.4, 134.2, 111.6, 121.9, 88.5, 79.2, 35.6, 41.7, 38.5, 154.5, 102.7, 106.8], 88.4),
}
# Table 6: the CE of the last twelve of them, and the mCE of all 15.
TABLE_6 = {
    "SimCLR": ([94.8, 103.3, 101.8, 101.9, 83.7, 80.6, 65.6, 71.5, 54, 106.8, 105.2, 93], 87.5),
    "ReLIC": ([81.4, 96.9, 92.7, 93.2, 73.7, 71.2, 54.5, 60.2, 46.9, 97.4, 85.5, 77.2], 76.4),
    "BYOL": ([75, 93.6, 86.3, 87.9, 74.3, 69.1, 48.5, 55, 48.6, 90.4, 74.3, 73], 72.3),
    "ReLIC-t": ([73.2, 94, 81.9, 87, 73.2, 68, 47.5, 54.2, 48.4, 89.5, 75.6, 71.8], 70.8),
}


def flat(clean, means):
    return Errors(clean, {(name, severity): mean for name, mean in means.items() for severity in SEVERITIES})


@pytest.mark.parametrize("method", TABLE_7)
def test_the_appendixs_two_tables_agree_under_our_arithmetic(method):
    """Table 6's CEs give the errors, and one of Table 7's cells the clean error. The other cells must follow."""
    (relative, mrce), (ce, mce) = TABLE_7[method], TABLE_6[method]
    errors = {name: share / 100 * TEST[name] for name, share in zip(list(TEST)[3:], ce, strict=True)}
    clean = errors["brightness"] - relative[10] / 100 * (0.565 - 0.435)
    rows = summarize(flat(clean, errors), ALEXNET)["corruptions"]
    assert [100 * row["relative_ce"] for row in rows.values()] == pytest.approx(relative[3:], abs=0.5)

    noise = {name: clean + share / 100 * (TEST[name] - 0.435) for name, share in zip(TEST, relative[:3], strict=False)}
    result = summarize(flat(clean, noise | errors), ALEXNET)
    assert (100 * result["mrce"], 100 * result["mce"]) == pytest.approx((mrce, mce), abs=0.2)


def test_by_hand():
    ours = Errors(
        0.1, flat(0, dict.fromkeys(ALL, 0.2)).corrupted | {("fog", 5): 0.7} | {(name, 1): 1 for name in VALIDATION}
    )
    result = summarize(ours, flat(0.2, dict.fromkeys(ALL, 0.6)))
    fog = result["corruptions"]["fog"]
    assert (fog["error"], fog["ce"], fog["relative_ce"]) == pytest.approx((0.3, 0.5, 0.5))
    assert (result["mean_error"], result["mce"], result["mrce"]) == pytest.approx(
        (3.1 / 15, (14 / 3 + 0.5) / 15, 4 / 15)
    )
    assert (summarize(ours)["mce"], summarize(ours)["mean_error"]) == (None, result["mean_error"])


def test_a_partial_set_has_no_mce():
    errors = Errors(0.1, flat(0, {"fog": 0.819}).corrupted | {("snow", 1): 0.5})
    result = summarize(errors, ALEXNET)
    assert (result["mce"], result["partial"]["mce"], result["partial"]["over"]) == (None, 1, ["fog"])
    assert (len(result["partial"]["missing"]), result["corruptions"]["snow"]["ce"]) == (69, None)


def test_a_baseline_that_corruption_does_not_harm_gives_no_relative_ce():
    result = summarize(ALEXNET, flat(0.5, dict.fromkeys(ALL, 0.5)))
    assert (result["mrce"], result["mce"] > 1) == (None, True)


def test_a_baseline_that_corruptions_do_not_hurt_gives_no_relative_error():
    def flat(clean, corrupted):
        return Errors(clean, dict.fromkeys(ALEXNET.corrupted, corrupted))

    assert {summarize(flat(0.2, 0.25), flat(n / 100, n / 100))["mrce"] for n in range(1, 100)} == {None}
