"""Runs and stores of every released format still open. Never regenerate a fixture; add one for a new version."""

import json
import shutil
from dataclasses import fields
from itertools import product

import numpy as np
import pytest
import torch

import fmlab
from fmlab.codecs import Channels, Columns, Pixels
from fmlab.config.settings import Settings
from fmlab.datasets import store
from fmlab.objectives.methods import likelihood_weight
from fmlab.runs import schema
from fmlab.runs.records import complete_net_record, describe_net
from fmlab.runs.run import Run
from tests.helpers import ROOT, on_cpu_only

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.mark.parametrize("version, kind", [*product(range(1, schema.FORMAT + 1), ["images", "table"]), (2, "series")])
def test_a_released_run_samples_as_it_did_and_trains_on(tmp_path, version, kind):
    run = shutil.copytree(FIXTURES / f"run-v{version}-{kind}", tmp_path / "run")
    then, flow = json.loads((run / "expected.json").read_text()), fmlab.load(run)
    made = flow.sample(noise=np.array(then["noise"]), solver="euler", nfe=4).x
    np.testing.assert_allclose(made, then["x"], atol=1 if kind == "images" else 0, rtol=1e-3)
    snapshot_fingerprint = flow.at_step(6).fingerprint
    assert flow.at_step(flow.step).step == len(flow.run.log()) == 6
    assert fmlab.train(FIXTURES / f"store-v{version}-{kind}", run=run, **then["settings"] | {"steps": 8}).step == 8
    assert json.loads((run / "run.json").read_text())["format"] == schema.FORMAT
    assert fmlab.load(run).at_step(6).fingerprint == snapshot_fingerprint


@on_cpu_only
@pytest.mark.parametrize("kind", ["images", "table"])
def test_released_run_resumes_to_the_weights_that_the_release_reached(tmp_path, kind):
    """resumed-v1.json holds what release 0.1.0 computed for this call, so it pins the whole restored state."""
    run = shutil.copytree(FIXTURES / f"run-v1-{kind}", tmp_path / "run")
    settings = json.loads((run / "expected.json").read_text())["settings"] | {"steps": 8, "precision": "float32"}
    expected, initial = json.loads((FIXTURES / "resumed-v1.json").read_text())[kind], Run(run).read_newest_checkpoint()
    log = fmlab.train(FIXTURES / f"store-v1-{kind}", run=run, **settings).run.log()
    np.testing.assert_allclose([[line["loss"], line["held_out"]] for line in log], expected["losses"], rtol=1e-4)
    final = Run(run).read_newest_checkpoint()
    for key in ("net", "average"):
        change = torch.cat([(final[key][name] - value).flatten() for name, value in initial[key].items()])
        expected_change = torch.tensor(expected[f"{key}_change"])
        assert (change - expected_change).norm() < 0.01 * expected_change.norm(), key
    assert final["best_loss"] == pytest.approx(expected["best_loss"] or float("inf"), rel=1e-4)


def test_scoreflow_run_with_score_output_opens_and_resumes(tmp_path, monkeypatch):
    settings = {"method": "scoreflow", "run": tmp_path, "skip": False, "batch_size": 16}
    score_method = fmlab.Method(fmlab.VPPath(), "score", likelihood_weight)
    with monkeypatch.context() as patch:
        patch.setitem(fmlab.METHODS, "scoreflow", score_method)
        expected = fmlab.train("moons", steps=3, **settings).sample(4, nfe=4).x
    np.testing.assert_array_equal(fmlab.load(tmp_path).sample(4, nfe=4).x, expected)
    for steps, method in [(5, "scoreflow"), (7, score_method)]:
        resumed = fmlab.train("moons", steps=steps, **settings | {"method": method})
        assert resumed.step == steps and resumed.method == fmlab.load(tmp_path).method == score_method


def test_a_module_still_matches_its_record_in_a_released_run():
    then = {"type": "mlp", "dim": 2, "width": 128, "depth": 3, "fourier": 16, "bandwidth": 3.0}
    assert describe_net(fmlab.MLP()) == complete_net_record(then | {"dropout": 0.0, "fade": False, "classes": 0})


def test_a_released_solver_samples_as_it_did(tmp_path):
    run = shutil.copytree(FIXTURES / "run-v1-table", tmp_path / "run")
    flow, noise = fmlab.load(run), np.array(json.loads((run / "expected.json").read_text())["noise"])
    solver = flow.fit_solver(3)
    assert repr(solver) == "fitted-3-b4493d4a"
    np.testing.assert_allclose(
        np.asarray(flow.sample(noise=noise, solver=solver).x)[:, 0], [62.8858, 62.6953], atol=1e-3
    )


@pytest.mark.parametrize("version", range(1, store.FORMAT + 1))
def test_a_released_store_holds_what_it_did(version):
    data = fmlab.open_dataset(FIXTURES / f"store-v{version}-images")
    assert (data.classes, len(data.train), len(data.held_out)) == (["blue", "red"], 9, 1)
    assert (data.train.rows[:, 0, 0, 0] == 200 * data.train.labels).all()


@pytest.mark.parametrize(
    "kind, stored", [(Settings, schema.SETTINGS), *((codec, codec.schema) for codec in (Pixels, Columns, Channels))]
)
def test_schema_stores_every_field(kind, stored):
    assert set(stored.attributes.values()) == {field.name for field in fields(kind)}


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": schema.FORMAT + 1}))
    with pytest.raises(ValueError, match="Upgrade"):
        fmlab.load(tmp_path)
