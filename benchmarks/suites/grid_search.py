"""A grid search over the ZZ kernel's scale, beside Qiskit's `FidelityStatevectorKernel`, on a CPU.

Each side runs once, compilation included, in float64. Qiskit's takes many minutes.
"""

import importlib.util
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from qdp_jax.compat.qiskit import zz_feature_map

FEATURES, FOLDS = 8, 3
SCALES = [0.01, 0.03, 0.1, 0.2, 0.5, 1.0]


def run(quick: bool) -> Iterator[dict[str, Any]]:
    if not importlib.util.find_spec("qiskit_machine_learning"):
        print("grid_search needs Qiskit Machine Learning; nothing was timed.", file=sys.stderr)
        return
    from qiskit.circuit import library
    from qiskit_machine_learning.kernels import FidelityStatevectorKernel
    from sklearn import datasets, decomposition, model_selection, pipeline, preprocessing, svm

    from qdp_jax.sklearn import FidelityKernel

    x, y = (array[: 40 if quick else None] for array in datasets.load_digits(return_X_y=True))
    x = decomposition.PCA(FEATURES, random_state=0).fit_transform(x)
    x, scales = preprocessing.minmax_scale(x, (0, np.pi)), SCALES[: 2 if quick else None]

    # Without its projection onto positive matrices, Qiskit does the same job and is faster.
    peer = FidelityStatevectorKernel(
        feature_map=library.zz_feature_map(FEATURES), enforce_psd=False
    )
    scaler = preprocessing.FunctionTransformer(lambda rows, scale: scale * rows)
    searches = {
        "qdp_jax": (svm.SVC(kernel=FidelityKernel(zz_feature_map)), {"kernel__scale": scales}),
        "Qiskit": (
            pipeline.Pipeline([("scaler", scaler), ("svc", svm.SVC(kernel=peer.evaluate))]),
            {"scaler__kw_args": [{"scale": scale} for scale in scales]},
        ),
    }
    row: dict[str, Any] = {"job": f"{len(x)} digits, {len(scales)} scales, {FOLDS} folds"}
    scores = []
    jax.clear_caches()
    for name, (model, grid) in searches.items():
        search = model_selection.GridSearchCV(
            model, grid, cv=FOLDS, refit=False, error_score="raise"
        )
        start, busy = time.perf_counter(), time.process_time()
        with jax.default_device(jax.devices("cpu")[0]):
            scores.append(search.fit(x, y).cv_results_["mean_test_score"])
        row[f"{name} s"] = time.perf_counter() - start
        row[f"{name} CPU s"] = time.process_time() - busy
    if not np.array_equal(*scores):
        raise AssertionError(f"The scores differ: {scores}.")
    yield row | {"speed-up": row["Qiskit s"] / row["qdp_jax s"], "best score": scores[0].max()}
