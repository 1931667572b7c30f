"""BERT's own run_classifier.py, on a small model and made-up sentence pairs."""

import json
import os
import sys

import numpy as np
import tensorflow as tf
from bert import run_classifier

folder, numbers = sys.argv[1], np.random.RandomState(0)
words = [f"w{number}" for number in range(40)]
sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
files = {
    "vocab.txt": ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words],
    "config.json": [json.dumps({"vocab_size": 44, "intermediate_size": 64, **sizes})],
}
for name in ("train.tsv", "dev.tsv"):
    pairs = [[" ".join(numbers.choice(words, 5)) for _ in range(2)] for _ in range(65)]
    files[name] = [f"{row % 2}\t0\t0\t{a}\t{b}" for row, (a, b) in enumerate(pairs)]
for name, lines in files.items():
    with open(os.path.join(folder, name), "w") as file:
        print(*lines, sep="\n", file=file)

# It has no flag for a seed. Its rate also races with its step, so it is held level.
config, decay = tf.contrib.tpu.RunConfig, tf.train.polynomial_decay
tf.contrib.tpu.RunConfig = lambda **options: config(tf_random_seed=1, **options)
tf.train.polynomial_decay = lambda rate, *args, **kwargs: rate
flags = f"""--task_name=mrpc --do_train --do_eval --data_dir={folder}
    --vocab_file={folder}/vocab.txt --bert_config_file={folder}/config.json
    --output_dir={folder} --max_seq_length=16 --train_batch_size=8 --num_train_epochs=1
    --learning_rate=1e-3 --warmup_proportion=0"""
tf.flags.FLAGS(["run_classifier", *flags.split()])
run_classifier.main(None)
with open(os.path.join(folder, "eval_results.txt")) as results:
    print("loss:", *(line.split()[-1] for line in results))
