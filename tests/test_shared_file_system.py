"""Ranks on nodes that cache failed lookups, as NFS clients do. Each rank is a thread with a cache of its own."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import fmlab
from fmlab.evaluation.chunk_cache import load_arrays, open_chunk_cache
from fmlab.evaluation.features import FeatureSpace
from fmlab.evaluation.reference import summarize_split
from fmlab.runtime.distributed import Ranks
from tests.helpers import draw_noise_images, simulate_read_only


@pytest.fixture
def run_on_two_nodes(monkeypatch):
    """Calls `function(ranks)` on both, and fails if a rank looked up a missing path that the other then created."""
    barrier, mailbox, node = threading.Barrier(2, timeout=30), [], threading.local()
    failed_lookups, creators, stat, replace = set(), {}, os.stat, os.replace

    class ThreadRanks(Ranks):
        def broadcast_object(self, value):
            if self.is_main_process:
                mailbox.append(value)
            barrier.wait()
            value = mailbox[-1]
            barrier.wait()
            return value

        def barrier(self):
            barrier.wait()

    def record_stat(path, **options):
        try:
            return stat(path, **options)
        except FileNotFoundError:
            failed_lookups.add((os.fspath(path), getattr(node, "rank", None)))
            raise

    def record_replace(source, target):
        creators[os.fspath(target)] = node.rank
        replace(source, target)

    def run(function):
        def run_rank(rank):
            node.rank = rank
            return function(ThreadRanks(rank, 2))

        with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
            patch.setattr(os, "stat", record_stat)
            patch.setattr(os, "replace", record_replace)
            results = list(pool.map(run_rank, range(2)))
        assert creators and not [path for path, rank in failed_lookups if creators.get(path, rank) != rank]
        return results

    return run


@pytest.mark.parametrize("is_read_only", [False, True])
def test_ranks_share_chunks_and_scores(run_on_two_nodes, tmp_path, is_read_only):
    def compute_scores(ranks):
        def list_workers():
            files = cache.compute_chunks("Test", {"n": 8}, 8, 2, lambda rows: {"rank": np.array(ranks.rank)})
            return [{"workers": [int(load_arrays(file)["rank"]) for file in files]}]

        with open_chunk_cache(tmp_path / "scores", ranks) as cache:
            return cache.get_or_compute_scores({"n": 8}, list_workers), cache.get_or_compute_scores(
                {"n": 8}, pytest.fail
            )

    with simulate_read_only(tmp_path) if is_read_only else nullcontext():
        assert run_on_two_nodes(compute_scores) == [([{"workers": [0, 1, 0, 1]}],) * 2] * 2


def test_ranks_receive_the_reference(run_on_two_nodes):
    data = fmlab.open_dataset(draw_noise_images(20))
    space = FeatureSpace.choose("random", data.units, torch.device("cpu"))
    for summary in run_on_two_nodes(lambda ranks: summarize_split(data, "train", 18, space, ranks)):
        np.testing.assert_allclose(summary.moments.mean, space(data.train.rows).mean(0), rtol=1e-4, atol=1e-6)
