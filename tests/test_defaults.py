"""The settings that training chooses, and its limits."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import fmlab
from fmlab.runtime import distributed as ranks
from fmlab.training.job import TrainRequest
from tests.helpers import CosinePath, draw_noise_images

POINTS = np.random.default_rng(0).normal(size=(2000, 2))


class LinearPath(fmlab.GaussianPath):
    def schedule(self, t):
        return t, 1 - t


def choose_settings(data, **request):
    return TrainRequest(data, request).resolve_settings(ranks.Ranks())


@pytest.mark.parametrize(
    "method",
    [
        fmlab.Method(fmlab.OTPath(), weight=lambda path, t: torch.ones_like(t)),
        fmlab.Method(fmlab.OTPath(), weight=lambda path, t: 1 + t),
        fmlab.OTPath(sigma_min=1e-4),
        LinearPath(),
    ],
)
def test_variants_of_fm_ot_get_its_recipe(method):
    expected = choose_settings(POINTS, method="fm-ot")
    assert expected.late == 2
    assert replace(choose_settings(POINTS, method=method), method=expected.method) == expected


@pytest.mark.parametrize("method", ["fm-diff", CosinePath()])
def test_other_paths_get_uniform_times(method):
    assert choose_settings(POINTS, method=method).late == 1


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_labelled_images_are_flipped_only_on_request(recipe):
    images, labels = draw_noise_images(20), ["left", "right"] * 10
    describe_augmentation = fmlab.MODALITIES["image"].describe_augmentation
    labelled = choose_settings(images, recipe=recipe, labels=labels)
    assert not labelled.flip and describe_augmentation(labelled) == ["Augmentation: none"]
    assert choose_settings(images, recipe=recipe, labels=labels, flip=True).flip
    assert "horizontal flips" in describe_augmentation(choose_settings(images, recipe=recipe))[0]


@pytest.mark.parametrize(
    "data, settings, message",
    [
        ("missing-directory", {"batch_size": 10**9}, "batch_size=1,000,000,000 exceeds the limit of 4,194,304"),
        ("missing-directory", {"pairs": 10**10}, "pairs=10,000,000,000 exceeds the limit"),
        (draw_noise_images(20, 64), {"batch_size": 10**6}, "batch_size=1,000,000 exceeds the limit of 87,381"),
    ],
)
def test_sizes_that_cannot_be_allocated_are_refused(data, settings, message):
    with pytest.raises(ValueError, match=message):
        fmlab.plan(data, **settings)


def test_nccl_times_out_in_minutes_and_gloo_in_hours(monkeypatch):
    timeouts = {}
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(ranks.atexit, "register", lambda function: None)
    for name in ("init_process_group", "new_group"):
        monkeypatch.setattr(ranks.dist, name, lambda backend, timeout: timeouts.update({backend: timeout}))
    monkeypatch.setattr(ranks.dist, "get_rank", lambda: 0)
    monkeypatch.setattr(ranks.dist, "get_world_size", lambda: 2)
    try:
        ranks.Ranks.join(torch.device("cuda"))
    finally:
        ranks._get_message_group.cache_clear()
    assert timeouts["nccl"].total_seconds() <= 1800 and timeouts["gloo"].total_seconds() >= 4 * 3600
