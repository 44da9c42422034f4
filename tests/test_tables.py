"""Column types and codecs, and the tables that keep the ordinary MLP. test_mixed_tables.py has the others."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.datasets import load_wine

import fmlab
from fmlab import open_dataset
from fmlab.codecs import Columns, MixedColumns, WarpedColumns, build_codec
from fmlab.datasets.dataset import compute_fingerprint
from fmlab.modalities.table import TableModality

DISTRIBUTIONS = {
    "lognormal": stats.lognorm(2.5),
    "uniform": stats.uniform(-1, 2),
    "proportion": stats.beta(5, 2),
    "negative": stats.weibull_max(1),
    "cauchy": stats.cauchy(3, 0.1),
}


def decode_noise(units, row_count=20_000):
    """The samples of an untrained flow."""
    return units.decode(torch.randn(row_count, *units.shape, generator=torch.Generator().manual_seed(0)))


def round_trip(units, table):
    stored = build_codec(json.loads(json.dumps(units.to_record())))
    return stored.decode(stored.encode(torch.from_numpy(stored.pack(table)), 0.5))


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_warp_matches_the_support_and_density(name):
    distribution = DISTRIBUTIONS[name]
    units = open_dataset(distribution.rvs(3000, random_state=0)).units
    samples = decode_noise(units)[:, 0]
    low, high = distribution.support()
    assert low < samples.min() and samples.max() < high
    assert stats.kstest(samples, distribution.cdf).statistic < 0.035
    fresh = distribution.rvs((3000, 1), random_state=1)
    packed = torch.from_numpy(units.pack(fresh))
    log_prob = stats.norm.logpdf(packed[:, 0]) + units.compute_log_jacobian(packed, 0.5).numpy()
    assert log_prob.mean() == pytest.approx(distribution.logpdf(fresh).mean(), abs=0.02)


def test_transform_has_the_jacobian_of_autograd():
    table = pd.DataFrame({name: known.rvs(500, random_state=len(name)) for name, known in DISTRIBUTIONS.items()})
    units = open_dataset(table).units
    transform = units.to_transform()
    x = torch.linspace(-3, 2.5, 5, dtype=torch.float64)[None]
    values = transform(x)
    expected = torch.autograd.functional.jacobian(transform, x)[0, :, 0].slogdet().logabsdet
    assert transform.log_abs_det_jacobian(x, values).item() == pytest.approx(expected.item())
    assert units.compute_log_jacobian(x, 0.5).item() == pytest.approx(-expected.item())
    torch.testing.assert_close(transform.inv(values), x)
    np.testing.assert_allclose(values, units.decode(x))


def test_dequantisation_fills_each_cell_exactly():
    random = np.random.default_rng(0)
    rows = np.column_stack([random.integers(0, 50, 2000), random.geometric(0.05, 2000), random.poisson(900, 2000)])
    units, u = open_dataset(rows).units, torch.from_numpy(random.random(rows.shape, np.float32))
    np.testing.assert_allclose(
        units.values(units.encode(torch.from_numpy(units.pack(rows)), u)), rows + u.numpy() - 0.5, atol=0.01
    )


def test_one_outlier_does_not_widen_the_samples():
    values = np.random.default_rng(0).normal(size=2000)
    values[7] = 999_999
    assert np.quantile(decode_noise(open_dataset(values).units), 0.9) == pytest.approx(1.28, abs=0.1)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.sampled_from(list(DISTRIBUTIONS)), st.floats(-1e3, 1e3), st.floats(1e-2, 1e4), st.integers(20, 700))
def test_warp_is_invertible_at_any_offset_and_scale(name, offset, scale, row_count):
    values = offset + scale * DISTRIBUTIONS[name].rvs((row_count, 1), random_state=row_count)
    np.testing.assert_allclose(round_trip(open_dataset(values).units, values), values, rtol=1e-4, atol=1e-5 * scale)


def test_simplest_codec_is_chosen():
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(500, 3)))
    assert type(open_dataset(table).units) is Columns
    assert list(open_dataset(table).examples().x.columns) == [0, 1, 2]
    assert type(open_dataset(np.exp(table)).units) is WarpedColumns
    assert type(open_dataset(np.exp(table), column_types=dict.fromkeys(range(3), "real")).units) is Columns
    assert type(open_dataset(table.clip(lower=0)).units) is MixedColumns
    assert type(open_dataset(table.mask(table > 2)).units) is MixedColumns
    assert type(open_dataset("checkerboard").units) is Columns


def test_every_dtype_survives_a_round_trip():
    random = np.random.default_rng(0)
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(0, 900, 200), "D")
    table = pd.DataFrame(
        {
            "price": random.lognormal(3, 1, 200).round(2),
            "single": random.normal(size=200).round(3).astype(np.float32),
            "byte": random.integers(0, 256, 200).astype(np.uint8),
            "nullable": pd.array([*random.integers(0, 99, 199), None], "Int64"),
            "flag": random.random(200) < 0.3,
            "town": random.choice(["Oslo", "São Paulo", None], 200),
            "size": pd.Categorical(random.choice(["S", "L"], 200), ["S", "M", "L"], ordered=True),
            "day": days,
            "local": days.tz_localize("Europe/Oslo"),
            "text_day": days.strftime("%Y-%m-%d"),
            "object_day": days.date,
            "wait": pd.to_timedelta(random.integers(1, 5000, 200), "s"),
            7: 2026,
        }
    )
    units = open_dataset(table).units
    pd.testing.assert_frame_equal(round_trip(units, table), table, check_exact=True)
    assert (decode_noise(units, 50).dtypes == table.dtypes).all()


def test_summary_names_each_type_and_overrides_apply():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"user_id": random.permutation(600), "zip": random.integers(1000, 1060, 600)})
    table["note"] = [f"call {index}" for index in range(600)]
    table["level"] = np.where(random.random(600) < 0.1, -200, random.gamma(2, size=600))
    assert open_dataset(table).notes == [
        "Integer from 1000 to 1059: 'zip'",
        "Number ≥ 0 with repeated values -200: 'level'",
        "Left out (identifiers or free text): 'user_id', 'note'",
    ]
    data = open_dataset(table, column_types={"ZIP": "category", "level": "ignore", "user_id": (0, 700)})
    assert data.notes[:2] == ["Integer from 0 to 700: 'user_id'", "Category: 'zip'"]
    assert data.units.names == ["user_id", "zip"]


@pytest.mark.parametrize(
    "change, column_types, message",
    [
        (
            {"b": ["unknown", *map(str, range(39))]},
            None,
            "'b' holds numbers but was read as text, because of 'unknown'",
        ),
        ({"b": "$5"}, None, "'b'.*'category'"),
        ({"b": 1j}, None, "complex"),
        ({"a": 1.0}, None, "no column that varies"),
        ({}, {"c": "category"}, "no columns named 'c'"),
        ({}, {"a": "categorical"}, "'category'"),
        ({}, {"a": "positive"}, "range from -1 to 1"),
        ({"b": "x"}, {"b": "date"}, "'b' must hold dates"),
    ],
)
def test_bad_column_names_the_cause(change, column_types, message):
    with pytest.raises(ValueError, match=message):
        open_dataset(pd.DataFrame({"a": np.linspace(-1, 1, 40)}).assign(**change), column_types=column_types)


def test_category_limit():
    table = pd.DataFrame({"x": np.random.default_rng(0).normal(size=45_000), "code": np.arange(45_000) % 21_000})
    with pytest.raises(ValueError, match="21,000 categories; the limit for a table is 20,000"):
        open_dataset(table, column_types={"code": "category"})
    assert "Left out (21,000 categories" in open_dataset(table.astype({"code": "category"})).notes[-1]


def test_log_prob_is_in_the_users_units_and_matches_columns_by_name():
    truth = {"income": stats.lognorm(1, scale=50_000), "rate": stats.norm(0.003, 0.002)}
    table = pd.DataFrame({name: known.rvs(3000, random_state=len(name)) for name, known in truth.items()})
    flow, fresh = fmlab.train(table[:2500].assign(year=2026), steps=40), table[2500:]
    log_prob = flow.log_prob(fresh)
    assert log_prob.mean() == pytest.approx(sum(truth[name].logpdf(fresh[name]) for name in truth).mean(), abs=0.05)
    renamed = fresh[["rate", "income"]][:3].rename(columns=str.upper).assign(other="x")
    np.testing.assert_allclose(flow.log_prob(renamed), log_prob[:3], atol=1e-4)
    odd = flow.log_prob(fresh[:3].assign(year=[2026, 1999, 2026], income=[-1, 5e4, np.nan]))
    assert -np.inf < odd[0] < log_prob.min() - 5 and odd[1] == -np.inf and np.isnan(odd[2])
    with pytest.raises(ValueError, match="no columns named 'rate'"):
        flow.log_prob(fresh[["income"]])


def test_log_prob_of_forty_columns_is_a_function_of_the_row():
    rows = np.random.default_rng(0).normal(size=(300, 40))
    rows[:, 0] = (20 * rows[:, 0]).round()
    flow = fmlab.train(rows, steps=5, keep_best=False, lr=0.03, net={"width": 16, "depth": 1})
    together = flow.log_prob(np.concatenate([rows[:4], 30 * rows[4:5], rows[3::-1]]), tolerance=0.01)
    np.testing.assert_allclose(together[:4], together[:4:-1], atol=1e-3)
    assert flow.log_prob(rows[2:3], seed=5, tolerance=0.01)[0] == pytest.approx(together[2], abs=1e-3)


@pytest.mark.parametrize("step", [1, 500])
def test_integer_columns_get_probabilities(step):
    counts = step * np.random.default_rng(0).binomial(100, 0.5, (4000, 1))
    probabilities = np.exp(fmlab.train(counts, steps=20).log_prob(step * np.arange(101)[:, None]))
    assert abs(probabilities - stats.binom(100, 0.5).pmf(np.arange(101))).sum() < 0.06
    assert probabilities.sum() == pytest.approx(1, abs=0.01)


def test_complete_table_imputes_by_inpainting():
    x, noise = np.random.default_rng(0).normal(size=(2, 1000))
    table = pd.DataFrame({"x": x, "y": np.exp(x + 0.1 * noise)})
    flow = fmlab.train(table, steps=5)
    assert np.log(flow.sample(100, observed={"x": 1.0}, nfe=16).x.y).mean() == pytest.approx(1, abs=0.1)
    np.testing.assert_allclose(flow.impute(table[:5].assign(x=np.nan), draws=4).x, np.log(table.y[:5]), atol=0.2)


def test_affine_run_keeps_its_codec_rows_and_fingerprint(tmp_path, monkeypatch):
    """Format 1 dropped text columns and incomplete rows, and its fingerprint is that of the rest."""
    table = pd.DataFrame({"x": np.arange(60.0) ** 2 / 8, "town": ["Oslo", "Rome"] * 30})
    table.loc[3, "x"] = np.nan
    table.to_csv(tmp_path / "t.csv", index=False)
    with monkeypatch.context() as patch:
        patch.setattr(TableModality, "adapt_dataset", lambda self, data, request: data.to_codec_type("columns"))
        fmlab.train(tmp_path / "t.csv", steps=2, run=tmp_path / "run")
    data = fmlab.load(tmp_path / "run").data
    assert len(data.train) == 54 and data.fingerprint == compute_fingerprint(table[["x"]].dropna().to_numpy())
    resumed = fmlab.train(tmp_path / "t.csv", steps=4, run=tmp_path / "run")
    assert resumed.step == 4 and type(resumed.units) is Columns and resumed.units.names == ["x"]


@pytest.mark.slow
def test_small_table_does_not_overfit():
    rows = np.random.default_rng(1).permutation(load_wine().data)
    train, test = rows[36:], rows[:36]
    gaussian = stats.multivariate_normal(train.mean(0), np.cov(train.T), allow_singular=True).logpdf(test).mean()
    assert fmlab.train(train).log_prob(test).mean() > gaussian
