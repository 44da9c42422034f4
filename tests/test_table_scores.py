import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm

from fmlab.evaluation import table_scores
from fmlab.evaluation.table_scores import (
    compute_column_errors,
    compute_detector_auc,
    compute_nearer_share,
    compute_nearer_share_and_error,
    compute_shape_error,
    compute_trend_error,
    compute_utility,
)


def draw_table(row_count, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=row_count)
    return pd.DataFrame(
        {
            "x": x,
            "y": pd.array(np.where(random.random(row_count) < 0.1, np.nan, x + random.normal(size=row_count))),
            "day": pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(random.integers(0, 900, row_count), "D"),
            "town": random.choice(np.array(["Oslo", "Rome", None]), row_count),
            "positive": x > 0,
        }
    )


def test_column_errors_have_closed_forms():
    days = pd.date_range("2020-01-01", periods=6)
    real = pd.DataFrame({"x": [1, 2, 3, 4], "gaps": [1, 1, None, None], "town": list("aabb"), "day": days[:4]})
    synthetic = pd.DataFrame({"x": [2, 3, 4, 5], "gaps": [1] * 4, "town": ["a", "c", "c", None], "day": days[2:]})
    assert compute_column_errors(real, synthetic.iloc[:, ::-1]).tolist() == [0.25, 0.5, 0.75, 0.5]
    assert compute_shape_error(real, synthetic) == 0.5
    with pytest.raises(ValueError, match=r"lacks \['town'\]"):
        compute_shape_error(real, synthetic.drop(columns="town"))


def test_trend_error_has_closed_forms():
    numbers = pd.DataFrame({"a": [0.0, 1, 2, 3], "b": [0.0, 2, 4, 6]})
    assert compute_trend_error(numbers, numbers.assign(b=-numbers.b)) == pytest.approx(1)
    assert compute_trend_error(numbers, numbers.assign(b=7.0)) == pytest.approx(0.5)
    mixed = pd.DataFrame({"a": [0.0, 0, 1, 1], "b": list("xxyy")})
    assert compute_trend_error(mixed, mixed.assign(b=list("xyxy"))) == pytest.approx(0.5)
    assert math.isnan(compute_trend_error(mixed[["a"]], mixed[["a"]]))


def test_detector_approaches_the_optimal_auc():
    real, other = (pd.DataFrame({"x": x}) for x in np.random.default_rng(0).normal(size=(2, 3000)))
    assert compute_detector_auc(real, other + 2) == pytest.approx(norm.cdf(2 / math.sqrt(2)), abs=0.02)


def test_detector_sees_lost_dependence_that_shape_error_misses():
    real = draw_table(600, 0)
    shuffled = real.assign(positive=real.positive.to_numpy()[::-1])
    assert compute_shape_error(real, shuffled) == pytest.approx(0)
    assert compute_detector_auc(real, shuffled) == pytest.approx(0.75, abs=0.05)
    assert compute_detector_auc(real, draw_table(600, 1)) == pytest.approx(0.5, abs=0.05)


def test_duplicates_do_not_move_the_detector():
    real = draw_table(600, 0)
    assert compute_detector_auc(real, real) == pytest.approx(0.5, abs=0.02)
    repeated = pd.concat([draw_table(200, 1)] * 3)
    assert compute_detector_auc(real, repeated) == pytest.approx(0.5, abs=0.07)


def test_detector_learns_the_frequencies_of_repeated_rows():
    real = pd.DataFrame({"a": ["x"] * 800 + ["y"] * 200})
    assert compute_detector_auc(real, real.replace({"x": "y", "y": "x"})) == pytest.approx(0.8, abs=0.02)


def test_utility_is_auc_for_classes_and_r2_for_numbers():
    train, test = draw_table(2000, 0), draw_table(2000, 1)
    assert compute_utility(train, test, "positive") > 0.99
    assert compute_utility(train.assign(positive=~train.positive), test, "positive") < 0.01
    assert compute_utility(train.assign(positive=True), test, "positive") == 0.5
    assert compute_utility(train[["x", "y"]], test[["x", "y"]], "y") == pytest.approx(0.5, abs=0.06)
    assert compute_utility(train, test, "town") == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("held_out_count", [1000, 4000])
@pytest.mark.parametrize("copied_share", [0, 0.5, 1])
def test_nearer_share_measures_copies_whatever_the_split(held_out_count, copied_share):
    train = draw_table(4000, 0)
    copy_count = int(4000 * copied_share)
    copies = train.assign(x=train.x + 1e-6)[:copy_count]
    synthetic = pd.concat([copies, draw_table(4000, 1)[copy_count:]])
    share = compute_nearer_share(synthetic, train, draw_table(held_out_count, 2))
    assert share == pytest.approx(0.5 + copied_share / 2, abs=0.04)


def test_nearer_share_error_is_its_spread_over_splits():
    real, synthetic = draw_table(200, 0)[["x"]], draw_table(200, 1)[["x"]] * 2
    orders = [real.sample(frac=1, random_state=seed) for seed in range(100)]
    shares, errors = np.array([compute_nearer_share_and_error(synthetic, rows[50:], rows[:50]) for rows in orders]).T
    assert errors.mean() == pytest.approx(shares.std(), rel=0.2)


def test_rows_in_both_splits_are_not_copies():
    table = pd.DataFrame({"a": list("xy") * 100})
    assert compute_nearer_share(table, table, table[:20]) == pytest.approx(0.5)


def test_large_tables_are_subsampled(monkeypatch):
    monkeypatch.setattr(table_scores, "MAX_CELLS", 500)
    assert table_scores.subsample_rows(draw_table(1000, 0)).shape == (100, 5)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(1, 40), st.integers(1, 40))
def test_scores_accept_small_tables_with_empty_and_unique_columns(real_count, synthetic_count):
    real, synthetic = (
        draw_table(count, seed).assign(empty=np.nan, never=pd.NaT, name=[f"{seed} {index}" for index in range(count)])
        for seed, count in enumerate((real_count, synthetic_count))
    )
    for score in (compute_shape_error, compute_trend_error, compute_detector_auc):
        assert not abs(score(real, synthetic) - 0.5) > 0.5 + 1e-9
    assert compute_nearer_share(real, real, synthetic) == pytest.approx(1)
