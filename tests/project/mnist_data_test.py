"""The example's reader of MNIST files."""

import gzip
import random
import sys
import unittest
from pathlib import Path

import numpy as np
import support
from absl.testing import parameterized

from graphsync import testing

sys.path.append(str(support.ROOT / "examples"))
import mnist_data

FASHION = Path("/usr/share/datasets/fashion-mnist")
IMAGES = np.random.RandomState(0).randint(0, 256, (6, 28, 28)).astype(np.uint8)
LABELS = np.uint8([3, 1, 4, 1, 5, 9])


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


class MnistDataTest(support.TestCase):
    def write(self, pattern="{}-{}-idx{}-ubyte", encode=bytes):
        folder = Path(self.create_tempdir())
        for split in ("train", "t10k"):
            for kind, array in [("images", IMAGES), ("labels", LABELS)]:
                path = folder / pattern.format(split, kind, array.ndim)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(encode(idx(array)))
        return folder

    def assertReads(self, location):
        for split in mnist_data.load(location):
            self.assertSame(split.images, IMAGES.reshape(6, 784))
            self.assertSame(split.labels, LABELS)

    @parameterized.product(
        pattern=[
            "{}-{}-idx{}-ubyte",
            "{}-{}.idx{}-ubyte",
            "{}-{}-idx{}-ubyte.gz",
            "MNIST/raw/{}-{}-idx{}-ubyte",
        ],
        encode=[bytes, gzip.compress],
    )
    def test_idx(self, pattern, encode):
        self.assertReads(self.write(pattern, encode))

    @parameterized.parameters((IMAGES, LABELS), (IMAGES.reshape(6, 784) / 255, np.eye(10)[LABELS]))
    def test_npz(self, images, labels):
        path = Path(self.create_tempdir(), "mnist.npz")
        np.savez(path, x_train=images, y_train=labels, x_test=images, y_test=labels)
        self.assertReads(path)
        self.assertReads(path.parent)
        path.write_bytes(path.read_bytes()[:-40])
        self.assertRaisesRegex(
            mnist_data.DataError, "mnist.npz.*cut off", mnist_data.load, path.parent
        )

    @parameterized.parameters(
        (b"<html>Forbidden</html>", "no IDX file"),
        (b"", "no IDX file"),
        (idx(LABELS), "28 x 28"),
        (idx(IMAGES[:5]), "a label for each"),
    )
    def test_a_wrong_file_is_named(self, content, message):
        folder = self.write()
        (folder / "t10k-images-idx3-ubyte").write_bytes(content)
        with self.assertRaisesRegex(mnist_data.DataError, message) as caught:
            mnist_data.load(folder)
        self.assertIn("t10k-images-idx3-ubyte", str(caught.exception))

    @parameterized.parameters(bytes, gzip.compress)
    def test_a_file_cut_off_anywhere_is_named(self, encode):
        path = self.write(encode=encode) / "train-images-idx3-ubyte"
        whole = path.read_bytes()
        for length in [*range(20), *random.Random(0).sample(range(len(whole)), 50)]:
            path.write_bytes(whole[:length])
            self.assertRaisesRegex(mnist_data.DataError, path.name, mnist_data.load, path.parent)
        path.unlink()
        self.assertRaisesRegex(
            mnist_data.DataError, "lacks " + path.name, mnist_data.load, path.parent
        )

    def test_the_sample_is_balanced_and_its_test_images_are_held_out(self):
        training, test = mnist_data.load(mnist_data.SAMPLE_DIR)
        self.assertSame(
            [np.bincount(training.labels), np.bincount(test.labels)], [[400] * 10, [100] * 10]
        )
        self.assertEmpty(set(map(bytes, training.images)) & set(map(bytes, test.images)))

    @unittest.skipUnless(FASHION.exists(), "needs Debian's dataset-fashion-mnist")
    def test_fashion_mnist(self):
        self.assertEqual(
            [split.images.shape for split in mnist_data.load(FASHION)], [(60000, 784), (10000, 784)]
        )


if __name__ == "__main__":
    testing.main()
