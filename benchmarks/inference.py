"""Posteriors from 10,000 simulations: fmlab beside the sbi package's FMPE and NPE, all with their defaults."""

import argparse
import contextlib
import importlib
import io
import os
import tempfile
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from torch import Tensor

import fmlab
from benchmarks.measure import time_call_on_one_thread
from benchmarks.simulators import TASKS, Task, read_reference

COUNT = 10_000

type Sampler = Callable[[np.ndarray], np.ndarray]


def train_fmlab(task: Task, theta: Tensor, x: Tensor) -> Sampler:
    flow = fmlab.train(theta, context=x)
    return lambda observation: flow.sample(COUNT, context=observation).x


def train_sbi(name: str, task: Task, theta: Tensor, x: Tensor) -> Sampler:
    from sbi import inference

    trainer = getattr(inference, name)(task.prior, show_progress_bars=False)
    with contextlib.redirect_stdout(io.StringIO()):
        posterior = trainer.build_posterior(trainer.append_simulations(theta, x).train())
    return lambda observation: posterior.sample((COUNT,), x=torch.tensor(observation), show_progress_bars=False).numpy()


MODELS = {"fmlab": train_fmlab, "FMPE": partial(train_sbi, "FMPE"), "NPE": partial(train_sbi, "NPE")}


def compute_c2st(reference: np.ndarray, samples: np.ndarray) -> float:
    """sbibm's classifier, on one of its five folds."""
    rows = (np.concatenate([reference, samples]).astype(np.float32) - reference.mean(0)) / reference.std(0)
    parts = train_test_split(rows, np.arange(len(rows)) < len(reference), test_size=0.2, random_state=1)
    classifier = MLPClassifier((10 * rows.shape[1],) * 2, max_iter=10_000, random_state=1)
    torch.set_flush_denormal(True)  # decayed weights would slow the fit several times
    accuracy = classifier.fit(parts[0], parts[2]).score(parts[1], parts[3])
    torch.set_flush_denormal(False)
    return accuracy


def report_model(wheel: str, task_name: str, model_name: str, observation_count: int) -> None:
    task = TASKS[task_name]
    torch.manual_seed(0)
    theta = task.prior.sample((COUNT,))
    sample, training_seconds = time_call_on_one_thread(partial(MODELS[model_name], task, theta, task.simulate(theta)))
    scores = []
    _, sampling_seconds = time_call_on_one_thread(partial(sample, read_reference(wheel, task_name, 1)[0]))
    for number in range(1, observation_count + 1):
        observation, reference = read_reference(wheel, task_name, number)
        scores.append(compute_c2st(reference, sample(observation)))
    print(
        f"{task_name}, {model_name}: {training_seconds:.1f} s to train, {sampling_seconds:.1f} s to sample, "
        f"C2ST {np.mean(scores or np.nan):.3f} (published NPE {task.published_npe}) {np.round(scores, 3).tolist()}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=os.path.abspath, help="from `pip download --no-deps sbibm`")
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--observations", type=int, default=10)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):  # sbi writes logs here
        os.environ["FMLAB_QUIET"] = "1"
        fmlab.train("moons", steps=1)  # so that imports are not timed
        if set(arguments.models) != {"fmlab"}:
            importlib.import_module("sbi.inference")
        for task_name in arguments.tasks:
            for model_name in arguments.models:
                report_model(arguments.wheel, task_name, model_name, arguments.observations)


if __name__ == "__main__":
    main()
