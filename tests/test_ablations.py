"""Time distributions, weight decay, named variants and trackers."""

from unittest.mock import Mock

import pytest
import torch
from scipy.stats import kstest, norm

import fmlab
from fmlab.runtime.distributed import Ranks
from fmlab.training.batches import Examples
from fmlab.training.job import TrainRequest

POINTS = fmlab.TOYS["moons"].sample(2000).numpy()
SMALL = {"net": {"width": 8, "depth": 2}, "batch_size": 32}


def test_logit_normal_sets_the_times_that_the_network_sees():
    method = fmlab.Method(fmlab.OTPath(), time_distribution=fmlab.LogitNormal(0.5, 1.5))
    job = TrainRequest(POINTS, {"method": method, "batch_size": 1000})
    batches = job.open_batches(Examples(job.data.train), job.build_train_step(job.resolve_settings(Ranks()), Ranks()))
    assert kstest(batches(0).t.logit().cpu(), norm(0.5, 1.5).cdf).statistic < 0.002
    assert fmlab.load(fmlab.train(POINTS, method=method, steps=1).run).method == method
    with pytest.raises(ValueError, match="Give one"):
        fmlab.train(POINTS, method=method, late=2)


@pytest.mark.parametrize("optimiser", ["muon", "adam"])
def test_weight_decay_shrinks_matrices_and_not_biases(optimiser):
    settings = {"steps": 1, "lr": 0.01, "ema": 0, "optimiser": optimiser, **SMALL}
    plain, decayed = (fmlab.train(POINTS, weight_decay=value, **settings).net for value in (0, 20))
    torch.testing.assert_close(decayed.hidden[0].weight, 0.8 * plain.hidden[0].weight)  # its first gradient is zero
    torch.testing.assert_close(decayed.hidden[0].bias, plain.hidden[0].bias)


def test_compare_scores_named_variants_on_the_same_draws(tmp_path):
    own = fmlab.Method(fmlab.OTPath(), time_distribution=fmlab.LogitNormal())
    variants = {"base": {}, "../Same": {}, "own": {"method": own}, "wide": {"net": fmlab.MLP(2, 16, 2), "steps": 9}}
    evaluation = {"n": 50, "n_likelihood": 20, "nfe": 2, "tolerance": 1e-2}
    table = fmlab.compare(POINTS, variants, run=tmp_path / "all", evaluation=evaluation, steps=6, **SMALL)
    assert list(table.index) == list(variants) and len(list((tmp_path / "all").iterdir())) == 4
    assert table.loc["base"].equals(table.loc["../Same"]) and table["NLL (nats)"].nunique() == 3
    assert {fmlab.load(runs[0]).settings.late for runs in table.attrs["runs"].values()} == {1}
    assert list(fmlab.compare(POINTS, ["fm-ot", own], evaluation=evaluation, steps=1, **SMALL).index) == [
        "fm-ot",
        "fm-ot (2)",
    ]


def test_compare_refuses_a_bad_variant_before_training_any(tmp_path):
    with pytest.raises(TypeError, match="Did you mean 'weight_decay'"):
        fmlab.compare(POINTS, {"a": {}, "b": {"weightdecay": 1}}, run=tmp_path / "all")
    with pytest.raises(ValueError, match="which all must share"):
        fmlab.compare(POINTS, {"a": {}, "b": {"seed": 1}}, run=tmp_path / "all")
    assert not (tmp_path / "all").exists()


def test_tracker_sends_each_log_line_once():
    received, writer = [], Mock()
    trackers = [fmlab.Tracker(lambda metrics, step: received.append((step, metrics["loss"]))), fmlab.Tracker(writer)]
    flow = fmlab.train(POINTS, steps=4, watch=lambda run: [tracker(run) for tracker in trackers], **SMALL)
    assert received == [(line["step"], line["loss"]) for line in flow.run.log()]
    assert [call.args[:0:-1] for call in writer.add_scalar.call_args_list if call.args[0] == "loss"] == received
    assert writer.add_image.call_count == 1
