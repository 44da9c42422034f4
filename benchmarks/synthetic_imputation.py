"""Imputation error of fmlab and of scikit-learn's IterativeImputer, with 20% of cells removed at random."""

from functools import partial
from typing import Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import IterativeImputer
from threadpoolctl import threadpool_limits

import fmlab
from benchmarks.measure import time_call_on_one_thread
from benchmarks.synthetic_data import build_parser, has_result, load_problems, read_result, write_result

ROW_COUNT = 5000
REMOVED_SHARE = 0.2


class BoostedTrees(BaseEstimator):
    """A classifier for category codes, which are the only whole numbers after standardisation; else a regressor."""

    def fit(self, features: np.ndarray, target: np.ndarray) -> Self:
        if (target == target.round()).all():  # without the penalty, rare classes make the fit diverge
            self.model_ = HistGradientBoostingClassifier(l2_regularization=1.0, max_iter=50, random_state=0)
        else:
            self.model_ = HistGradientBoostingRegressor(early_stopping=True, random_state=0)
        self.model_.fit(features, target)
        return self

    def predict(self, features: np.ndarray) -> np.ndarray:
        return self.model_.predict(features)


def impute_with_constants(table: pd.DataFrame) -> pd.DataFrame:
    return table.fillna(table.mean(numeric_only=True)).fillna(table.mode().iloc[0])


def impute_iteratively(table: pd.DataFrame, uses_trees: bool) -> pd.DataFrame:
    """Numbers are standardised. The linear default gets one-hot categories, and the trees get codes."""
    blocks = {}
    for name, column in table.items():
        if column.dtype.kind == "f":
            blocks[name] = ((column - column.mean()) / column.std()).to_frame()
        elif uses_trees:
            blocks[name] = column.astype("category").cat.codes.where(column.notna()).to_frame()
        else:  # a full set of indicators would predict each other exactly, and stay at their initial means
            indicators = pd.get_dummies(column, dtype=float).drop(columns=column.mode()[0])
            blocks[name] = indicators.where(column.notna(), axis=0)
    encoded = pd.concat(blocks, axis=1)
    imputer = IterativeImputer(BoostedTrees() if uses_trees else None, random_state=0)
    filled = pd.DataFrame(imputer.fit_transform(encoded.to_numpy(float)), columns=encoded.columns)
    columns = {}
    for name, column in table.items():
        if column.dtype.kind == "f":
            columns[name] = filled[name].iloc[:, 0] * column.std() + column.mean()
        elif uses_trees:
            columns[name] = column.astype("category").cat.categories[filled[name].iloc[:, 0].astype(int)]
        else:
            columns[name] = filled[name].assign(**{column.mode()[0]: 1 - filled[name].sum(axis=1)}).idxmax(axis=1)
    return pd.DataFrame(columns)


def impute_with_fmlab(table: pd.DataFrame) -> pd.DataFrame:
    return fmlab.train(table).impute(table)


IMPUTERS = {
    "constant": impute_with_constants,
    "iterative": partial(impute_iteratively, uses_trees=False),
    "iterative-trees": partial(impute_iteratively, uses_trees=True),
    "fmlab": impute_with_fmlab,
}


def score_imputation(truth: pd.DataFrame, imputed: pd.DataFrame, is_removed: np.ndarray) -> dict[str, float]:
    """Means over columns, of errors on the removed cells whose values are known."""
    removed = truth.where(is_removed)
    numbers = truth.select_dtypes("number")
    errors = (imputed[numbers.columns] - removed[numbers.columns]) / numbers.std()
    categories = removed.drop(columns=numbers.columns)
    is_wrong = (imputed[categories.columns] != categories).astype(float).where(categories.notna())
    return {
        "RMSE": np.sqrt((errors**2).mean()).mean(),
        "MAE": errors.abs().mean().mean(),
        "wrong categories %": 100 * is_wrong.mean().mean(),
    }


def main() -> None:
    arguments = build_parser(__doc__, IMPUTERS).parse_args()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    for problem in load_problems(arguments):
        truth = problem.train[:ROW_COUNT]
        is_removed = np.random.default_rng(0).random(truth.shape) < REMOVED_SHARE
        rows = {}
        for name in arguments.models:
            stem = arguments.output_directory / f"{problem.name}-imputed-{name}"
            if not has_result(stem):
                with threadpool_limits(1):
                    imputed, seconds = time_call_on_one_thread(partial(IMPUTERS[name], truth.mask(is_removed)))
                write_result(stem, imputed, {"seconds": seconds})
            imputed, record = read_result(stem)
            rows[name] = score_imputation(truth, imputed, is_removed) | record
        print(f"{problem.name}\n{pd.DataFrame.from_dict(rows, orient='index').round(3).to_string()}", flush=True)


if __name__ == "__main__":
    main()
