"""`evaluate`, `explore` and `fmlab score` on a trained table."""

import sys

import numpy as np
import pandas as pd
import pytest
from PIL import ImageColor

import fmlab
from fmlab import cli, pictures
from fmlab.evaluation.row_scores import score_file

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "x": np.where(RANDOM.random(600) < 0.4, np.nan, RANDOM.normal(size=600)),
        "doors": RANDOM.choice(["2", "4", "more", "NA"], 600),
        "y": RANDOM.normal(size=600),
    }
)
TABLE["sign"] = np.where(TABLE.y > 0, "plus", "minus")


@pytest.fixture(scope="module")
def flow():
    return fmlab.train(TABLE, steps=20, batch_size=64, labels="sign")


def test_evaluate_reports_table_scores_beside_real_rows(flow):
    scores = fmlab.evaluate(flow, metrics="table", nfe=8)
    # Complete samples beside rows with gaps would give 0.1 and 0.7.
    assert scores.loc["column shape error", "value"] < 0.08 and scores.loc["detector AUC", "n"] == 540
    assert scores.loc["AUC of sign from samples", "real data"] > 0.98
    assert scores.loc["share nearer to training rows", "value"] < 0.8
    assert scores["real data"].notna().tolist() == [False, True] * 3 + [True, True]


def test_evaluate_detects_other_data(flow):
    scores = fmlab.evaluate(flow, TABLE[:200].assign(doors="2"), metrics="table", nfe=4)
    assert scores.loc["detector AUC", "value"] > 0.8
    assert "real data" not in scores and set(scores["split"]) == {"given"}


def test_score_command_keeps_text_and_scores_each_row(flow, tmp_path, monkeypatch):
    lines = ["id,note,x,doors,y,sign", '007,"=1+1, NA",0.50,2,1e-1,plus', "008,None,?,4,-2,minus", "009,,1,?,1,plus"]
    (tmp_path / "rows.csv").write_text("\n".join(lines))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["fmlab", "score", str(flow.run.folder), "rows.csv", "--out", "scores.csv"])
    cli.main()
    written = (tmp_path / "scores.csv").read_text()
    assert [line.rsplit(",", 1)[0] for line in written.splitlines()] == lines
    rows = {"x": [0.5, None, 1], "doors": ["2", "4", None], "y": [0.1, -2, 1], "sign": ["plus", "minus", "plus"]}
    np.testing.assert_allclose(pd.read_csv("scores.csv").log_prob, flow.log_prob(pd.DataFrame(rows)), atol=1e-4)
    with pytest.raises(SystemExit, match="scores.csv exists"):
        cli.main()
    with pytest.raises(ValueError, match="already has a column 'log_prob'"):
        score_file(flow, "scores.csv", "scores.csv", overwrite=True)
    with pytest.raises(ValueError, match=r"\.csv file"):
        score_file(flow, "rows.csv", "scores.xlsx")
    assert (tmp_path / "scores.csv").read_text() == written


def test_explorer_draws_real_columns_for_tables_and_trails_for_planes(flow):
    def count_real_pixels(explorer):
        return (np.asarray(explorer.picture()) == ImageColor.getrgb(pictures.FAINT)).all(-1).sum()

    explorer = fmlab.explore(flow, n=200, nfe=4)
    assert count_real_pixels(explorer) > 5000 and explorer.bounds is None
    final = np.asarray(explorer.picture())[30:]  # below the title, which shows t
    explorer.t.value = 0.2
    assert (np.asarray(explorer.picture())[30:] != final).any()
    assert fmlab.explore(fmlab.TOYS["gaussians"].flow(), n=50, nfe=2).bounds is not None
