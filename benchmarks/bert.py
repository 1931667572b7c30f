"""Runs BERT's own run_classifier.py at its real size: bert.py base|large run -n 1 --auto ...

It needs the stack `libraries`. The weights are random, and the sentences are made up.
"""

from __future__ import annotations

import contextlib
import json
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

# Each one's width, layers, rows and length.
SIZES = {"base": (768, 12, 32, 512), "large": (1024, 24, 8, 128)}
_WORDS, _STEPS = 30522, 1


def write_input(folder: Path, name: str) -> list[str]:
    """Returns the script's flags."""
    width, layers, rows, length = SIZES[name]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(f"w{n}" for n in range(_WORDS - 4))]
    config = {"vocab_size": _WORDS, "hidden_size": width, "num_hidden_layers": layers}
    config.update(num_attention_heads=width // 64, intermediate_size=4 * width, type_vocab_size=2)
    sentences = np.random.RandomState(0).choice(words[4:], [_STEPS * rows + 1, 2, length // 2])
    lines = [f"{n % 2}\t0\t0\t{' '.join(a)}\t{' '.join(b)}" for n, (a, b) in enumerate(sentences)]
    (folder / "vocab.txt").write_text("\n".join(words))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "train.tsv").write_text("\n".join(lines))
    return f"""--task_name=mrpc --do_train --data_dir={folder} --vocab_file={folder}/vocab.txt
        --bert_config_file={folder}/config.json --output_dir={folder}/model --num_train_epochs=1
        --max_seq_length={length} --train_batch_size={rows}""".split()


def main(name: str, *flags: str) -> int:
    peaks: dict[int, int] = {}
    with tempfile.TemporaryDirectory() as folder:
        script = ["-m", "bert.run_classifier", *write_input(Path(folder), name)]
        began = time.monotonic()
        job = psutil.Popen([sys.executable, "-m", "graphsync", *flags, *script])
        while job.poll() is None:
            with contextlib.suppress(OSError, psutil.Error):  # One has just ended.
                for each in job.children(True):
                    status = Path(f"/proc/{each.pid}/status").read_text()
                    for kilobytes in re.findall(r"VmHWM:\s+(\d+)", status):
                        peaks[each.pid] = int(kilobytes) >> 10
            time.sleep(0.2)
    largest = sorted((peak for peak in peaks.values() if peak > 200), reverse=True)
    print(f"The workers' peaks were {largest} MB, and it took {time.monotonic() - began:.0f} s.")
    return job.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
