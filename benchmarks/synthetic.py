"""Synthetic rows from fmlab and from SDV's CTGAN and TVAE, with their defaults on one thread, scored alike."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd

import fmlab
from benchmarks.measure import time_call_on_one_thread
from benchmarks.synthetic_data import Problem, build_parser, has_result, load_problems, read_result, write_result
from fmlab.evaluation import table_scores

MODEL_NAMES = ("fmlab", "CTGAN", "TVAE")
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "LOKY_MAX_CPU_COUNT")
UNKNOWN = "?"  # Adult's mark is a category here, as in published figures. SDV makes one of a missing cell by itself.


def run_fmlab(problem: Problem, stem: Path) -> None:
    flow, train_seconds = time_call_on_one_thread(lambda: fmlab.train(problem.train.fillna(UNKNOWN)))
    samples, sample_seconds = time_call_on_one_thread(lambda: flow.sample(len(problem.train)).x)
    write_result(stem, samples, {"train_seconds": train_seconds, "sample_seconds": sample_seconds})


def run_peer(problem: Problem, stem: Path, model_name: str, python: str) -> None:
    train_file = stem.with_name(f"{problem.name}-train.csv")
    problem.train.to_csv(train_file, index=False)
    command = [python, "-P", Path(__file__).with_name("synthetic_peer.py"), model_name, train_file, stem]
    subprocess.run(command, check=True, env=os.environ | dict.fromkeys(THREAD_VARIABLES, "1"))


def score_samples(problem: Problem, samples: pd.DataFrame) -> dict[str, float]:
    train, test, samples = (table.fillna(UNKNOWN) for table in (problem.train, problem.test, samples))
    return {
        "shape %": 100 * table_scores.compute_shape_error(train, samples),
        "trend %": 100 * table_scores.compute_trend_error(train, samples),
        "detector": table_scores.compute_detector_auc(train, samples),
        "utility": table_scores.compute_utility(samples, test, problem.target),
        "nearer": table_scores.compute_nearer_share(samples, train.sample(len(test), random_state=0), test),
        "nearer, all rows": table_scores.compute_nearer_share(samples, train, test),
    }


def score_real_rows(problem: Problem) -> dict[str, float]:
    """The test rows in place of samples, and the training rows for the utility."""
    scores = score_samples(problem, problem.test)
    utility = table_scores.compute_utility(problem.train.fillna(UNKNOWN), problem.test.fillna(UNKNOWN), problem.target)
    return {name: scores[name] for name in ("shape %", "trend %", "detector")} | {"utility": utility}


def main() -> None:
    parser = build_parser(__doc__, MODEL_NAMES)
    parser.add_argument("--sdv-python", default=sys.executable, help="a Python that has SDV 2")
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    for problem in load_problems(arguments):
        rows = {"real rows": score_real_rows(problem)}
        for model_name in arguments.models:
            stem = arguments.output_directory / f"{problem.name}-{model_name}"
            if not has_result(stem) and model_name == "fmlab":
                run_fmlab(problem, stem)
            elif not has_result(stem):
                run_peer(problem, stem, model_name, arguments.sdv_python)
            samples, record = read_result(stem)
            rows[model_name] = score_samples(problem, samples) | record
        print(f"{problem.name}\n{pd.DataFrame.from_dict(rows, orient='index').round(3).to_string()}", flush=True)


if __name__ == "__main__":
    main()
