"""Writes small Keras and scikit-learn models with one row of inputs each, for `published.py`.

    pip install tensorflow-cpu tf2onnx skl2onnx
    python benchmarks/small_models.py FOLDER

They take microseconds, so they show what a call costs beyond the runtime's own work.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
import onnx
import skl2onnx
import tensorflow as tf
import tf2onnx
from keras import layers
from sklearn import cluster, decomposition, ensemble, linear_model, neighbors, neural_network, preprocessing, svm
from sklearn.datasets import load_breast_cancer
from sklearn.pipeline import make_pipeline


def save(path: Path, model: onnx.ModelProto, row: np.ndarray) -> None:
    onnx.save(model, path.with_suffix(".onnx"))
    np.savez(path.with_suffix(".npz"), **{model.graph.input[0].name: row})


def write_keras(folder: Path) -> None:
    random = np.random.default_rng(0)
    series, image = random.random((1, 50, 16), np.float32), random.random((1, 28, 28, 1), np.float32)
    ids = random.integers(0, 1000, (1, 40), np.int32)
    networks = {
        "dense": (series[:, 0], [layers.Dense(64, activation="relu")]),
        "embedding": (ids, [layers.Embedding(1000, 32), layers.GlobalAveragePooling1D()]),
        "convolutional": (image, [layers.Conv2D(16, 3, activation="relu"), layers.MaxPooling2D(), layers.Flatten()]),
        "rnn": (series, [layers.SimpleRNN(32)]),
        "gru": (series, [layers.GRU(32)]),
        "lstm": (series, [layers.LSTM(32)]),
    }
    for name, (row, hidden) in networks.items():
        network = keras.Sequential([*hidden, layers.Dense(10, activation="softmax")])
        network(row)
        signature = [tf.TensorSpec((None, *row.shape[1:]), row.dtype, "x")]
        save(folder / f"keras_{name}", tf2onnx.convert.from_function(tf.function(network), signature)[0], row)


def write_scikit_learn(folder: Path) -> None:
    features, labels = load_breast_cancer(return_X_y=True)
    rows = features.astype(np.float32)
    for estimator in (
        ensemble.RandomForestClassifier(random_state=0),
        ensemble.GradientBoostingRegressor(random_state=0),
        linear_model.LogisticRegression(),
        linear_model.Ridge(),
        svm.SVC(),
        neighbors.KNeighborsRegressor(),
        neural_network.MLPClassifier(max_iter=1000, random_state=0),
        cluster.KMeans(random_state=0),
        decomposition.PCA(5),
    ):
        pipeline = make_pipeline(preprocessing.StandardScaler(), estimator).fit(rows, labels)
        save(folder / type(estimator).__name__, skl2onnx.to_onnx(pipeline, rows[:1]), rows[:1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    write_keras(folder)
    write_scikit_learn(folder)
