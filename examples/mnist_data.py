"""Reads MNIST, or a data set of its layout, in the forms that people have it."""

from __future__ import annotations

import gzip
import re
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

SAMPLE_DIR = Path(__file__).resolve().parent.parent / "third_party" / "mnist"

_IDX_NAMES = {
    "x_train": "train-images-idx3-ubyte",
    "y_train": "train-labels-idx1-ubyte",
    "x_test": "t10k-images-idx3-ubyte",
    "y_test": "t10k-labels-idx1-ubyte",
}
_UNREADABLE = (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile)


class DataError(Exception):
    """The message names the file and what is wrong with it."""


class Split(NamedTuple):
    images: np.ndarray  # uint8, a row of 784 for each image
    labels: np.ndarray  # int32, 0 to 9


def load(location: str | Path) -> tuple[Split, Split]:
    """The training and the test split, from a folder or an .npz file."""
    path = Path(location).expanduser()
    if not path.exists():
        raise DataError(f"{path} does not exist")
    if path.is_file() and "ubyte" in path.name:
        path = path.parent
    if path.is_file():
        return _splits(_read_npz(path))
    # Archives often unpack into folders, and torchvision keeps its files in MNIST/raw.
    files = [f for depth in ("*", "*/*", "*/*/*") for f in sorted(path.glob(depth)) if f.is_file()]
    found = {}
    for key, name in _IDX_NAMES.items():
        pattern = re.sub("[-_]", "[-_.]", name) + r"(\.gz)?"
        found[key] = [f for f in files if re.fullmatch(pattern, f.name, re.IGNORECASE)]
    if all(found.values()):
        for key, paths in found.items():
            nearest = [p for p in paths if len(p.parts) == len(paths[0].parts)]
            if len({p.parent for p in nearest}) > 1:
                raise DataError(f"{path} has more than one {_IDX_NAMES[key]}: name one's folder")
        return _splits({key: (_read_idx(paths[0]), str(paths[0])) for key, paths in found.items()})
    for file in files:
        if file.name.lower() == "mnist.npz":
            return _splits(_read_npz(file))
    missing = ", ".join(_IDX_NAMES[key] for key, paths in found.items() if not paths)
    raise DataError(f"{path} has no mnist.npz, and lacks {missing} (gzipped or not)")


def _read_npz(path: Path) -> dict[str, tuple[np.ndarray, str]]:
    try:
        if not zipfile.is_zipfile(path):
            raise ValueError("it is cut off, or no .npz archive")
        with np.load(path) as archive:
            if not set(_IDX_NAMES) <= set(archive.files):
                raise ValueError(f"it holds {archive.files}, not {list(_IDX_NAMES)}")
            return {key: (archive[key], f"{key} in {path}") for key in _IDX_NAMES}
    except _UNREADABLE as error:
        raise DataError(f"cannot read {path}: {error}. Download it again.") from None


def _read_idx(path: Path) -> np.ndarray:
    try:
        data = path.read_bytes()
        while data[:2] == b"\x1f\x8b":  # Browsers unzip without renaming, and servers zip twice.
            data = gzip.decompress(data)
        if len(data) < 4 or data[:3] != b"\0\0\x08":
            raise ValueError(f"it is no IDX file of bytes, as it begins with {data[:16]!r}")
        start = 4 + 4 * data[3]
        shape = [int.from_bytes(data[at : at + 4], "big") for at in range(4, start, 4)]
        expected = start + int(np.prod(shape, dtype=np.float64))
        if len(data) != expected:
            state = "cut off" if len(data) < expected else "too long"
            raise ValueError(f"it is {state}, with {len(data):,} bytes of {expected:,}")
    except _UNREADABLE as error:
        raise DataError(f"cannot read {path}: {error}. Download it again.") from None
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def _splits(arrays: dict[str, tuple[np.ndarray, str]]) -> tuple[Split, Split]:
    return _split(*arrays["x_train"], *arrays["y_train"]), _split(
        *arrays["x_test"], *arrays["y_test"]
    )


def _split(images: np.ndarray, images_name: str, labels: np.ndarray, labels_name: str) -> Split:
    if images.dtype.kind not in "uif" or images.shape[1:] not in [(784,), (28, 28), (28, 28, 1)]:
        raise DataError(
            f"{images_name} should hold 28 x 28 images, but its shape is {images.shape}"
        )
    if not images.size:
        raise DataError(f"{images_name} holds no images")
    if images.dtype.kind == "f" and images.max() <= 1:
        images = np.round(images * 255)
    if not (images.min() >= 0 and images.max() <= 255):
        raise DataError(f"{images_name} should hold pixels from 0 to 255, or from 0 to 1")
    if labels.shape[1:] == (10,):
        labels = labels.argmax(axis=1)
    if labels.shape not in [(len(images),), (len(images), 1)]:
        raise DataError(
            f"{labels_name} should hold a label for each of the {len(images):,} images of "
            f"{images_name}, but its shape is {labels.shape}"
        )
    if labels.dtype.kind not in "uif" or not np.isin(labels, range(10)).all():
        raise DataError(f"{labels_name} should hold labels from 0 to 9")
    return Split(images.reshape(-1, 784).astype(np.uint8), labels.ravel().astype(np.int32))
