"""DeepCTR: DeepFM as an Estimator, with feature columns, Ftrl and Adagrad."""

import sys
from unittest import mock

import numpy as np
import tensorflow as tf

mock.patch("requests.get", side_effect=OSError).start()  # On import, it looks for a newer release.

from deepctr.estimator import DeepFMEstimator  # noqa: E402

np.random.seed(0)
features = {name: np.random.zipf(1.3, 96) % 50 for name in ("user", "item")}
features["price"] = np.random.uniform(size=96).astype(np.float32)
labels = (features["user"] + features["item"]) % 2
ids = [tf.feature_column.categorical_column_with_identity(name, 50) for name in ("user", "item")]
price = tf.feature_column.numeric_column("price")
model = DeepFMEstimator(
    [*ids, price],
    [*(tf.feature_column.embedding_column(column, 4) for column in ids), price],
    dnn_hidden_units=(16, 8),
    dnn_dropout=0.2,
    model_dir=sys.argv[1],
    config=tf.estimator.RunConfig(tf_random_seed=1),
)


def batches():
    return tf.data.Dataset.from_tensor_slices((features, labels.astype(np.float32))).batch(16)


for _ in range(2):
    model.train(batches)
    print("loss:", model.evaluate(batches)["loss"])
print("loss:", *(row["pred"][0] for row in model.predict(batches)))
