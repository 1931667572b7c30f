"""LibRecommender: AutoInt, SVD++ and NCF, with Adam on their tables."""

import os
import random
import sys

import numpy as np
import pandas as pd
import tensorflow as tf

# These are compiled against a NumPy that TensorFlow 1.15 cannot use, and it does without them.
for compiled in ("utils._similarities", "algorithms._als", "algorithms._bpr"):
    sys.modules[f"libreco.{compiled}"] = None

from libreco.algorithms import NCF, AutoInt, SVDpp  # noqa: E402
from libreco.data import DatasetFeat  # noqa: E402

np.random.seed(0)
ratings = pd.DataFrame({name: np.random.zipf(1.3, 96) % 30 for name in ("user", "item")})
ratings["label"] = np.random.randint(1, 6, 96)
ratings["genre"] = ratings["item"] % 4
data, info = DatasetFeat.build_trainset(ratings, [], ["genre"], ["genre"], [])
settings = {
    "embed_size": 4,
    "n_epochs": 2,
    "batch_size": 24,
    "lr": 0.01,
    "lower_upper_bound": (-99, 99),
}
for kind, own_settings in [
    (AutoInt, {"att_embed_size": [4], "use_bn": False}),
    (SVDpp, {}),
    (NCF, {"hidden_units": "8,4", "use_bn": False, "dropout_rate": 0.2}),
]:
    tf.reset_default_graph()
    tf.set_random_seed(1)
    random.seed(1)
    model = kind("rating", info, **settings, **own_settings)
    model.fit(data, verbose=0)
    print("\nloss:", *model.predict(ratings["user"].values[:8], ratings["item"].values[:8]))
tf.train.Saver().save(model.sess, os.path.join(sys.argv[1], "model"))
