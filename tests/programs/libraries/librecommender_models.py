"""LibRecommender: NCF, SVD++ and GRU4Rec, with Adam on tables and sparse lookups."""

import os
import random
import sys

import numpy as np
import pandas as pd
import tensorflow as tf

# These are compiled against a NumPy that TensorFlow 1.15 cannot use, and it does without them.
for compiled in ("utils._similarities", "algorithms._als", "algorithms._bpr"):
    sys.modules[f"libreco.{compiled}"] = None

from libreco.algorithms import NCF, RNN4Rec, SVDpp  # noqa: E402
from libreco.data import DatasetPure  # noqa: E402

np.random.seed(0)
ratings = pd.DataFrame({name: np.random.zipf(1.3, 96) % 30 for name in ("user", "item")})
ratings["label"] = np.random.randint(1, 6, 96)
data, info = DatasetPure.build_trainset(ratings)
settings = dict(embed_size=4, n_epochs=2, batch_size=24, lr=0.001)
for kind, own_settings in [
    (SVDpp, {}),
    (RNN4Rec, dict(rnn_type="gru", hidden_units="8", recent_num=4)),
    (NCF, dict(hidden_units="8,4", use_bn=False, dropout_rate=0.2)),
]:
    tf.reset_default_graph()
    tf.set_random_seed(1)
    random.seed(1)
    model = kind("rating", info, **settings, **own_settings)
    model.fit(data, verbose=0)
    print("\nloss:", *model.predict(ratings["user"].values[:8], ratings["item"].values[:8]))
tf.train.Saver().save(model.sess, os.path.join(sys.argv[1], "model"))
