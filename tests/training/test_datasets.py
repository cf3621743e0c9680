import gzip
import os
import pickle

import numpy as np
import pytest

from workflows.train.datasets import CIFAR10, FashionMNIST, Synthetic, Text


def test_text_holds_out_windows_that_it_never_trains_on():
    train, held_out = Text(train=True), Text(train=False)
    assert 200 < len(held_out) <= 256 < len(train)
    assert not set(train.starts) & set(held_out.starts)
    inputs, targets = train[5]
    assert inputs[1:].tolist() == targets[:-1].tolist()


def test_text_joins_a_directorys_files_but_not_the_hidden_ones(tmp_path):
    (tmp_path / ".git").mkdir()
    (tmp_path / ".git" / "HEAD").write_text("hidden")
    (tmp_path / "a.txt").write_text("one ")
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(b"two"))
    assert Text(True, str(tmp_path)).text.tobytes() == b"one two"


def test_a_short_text_still_has_both_splits_and_an_empty_one_is_an_error(tmp_path):
    (tmp_path / "a.txt").write_text("ten bytes.")
    assert [len(Text(train, str(tmp_path))) for train in (True, False)] == [1, 1]
    (tmp_path / "a.txt").write_text("")
    with pytest.raises(ValueError, match="0 bytes"):
        Text(True, str(tmp_path))


def test_synthetic_samples_repeat_and_end():
    samples = list(Synthetic(True, samples=3, shape=[2, 2]))
    assert len(samples) == 3
    assert samples[2][0].equal(Synthetic(True, shape=[2, 2])[2][0])


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype(np.uint8).tobytes()


def test_fashion_mnist_is_found_at_any_depth_gzipped_or_not(tmp_path):
    (raw := tmp_path / "FashionMNIST" / "raw").mkdir(parents=True)
    (raw / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(np.zeros((3, 28, 28)))))
    (raw / "t10k-labels-idx1-ubyte").write_bytes(idx(np.array([4, 5, 6])))
    image, label = FashionMNIST(str(tmp_path), train=False)[2]
    assert (image.shape, label) == ((1, 28, 28), 6)
    with pytest.raises(FileNotFoundError, match="train-images-idx3-ubyte, train-labels-idx1-ubyte"):
        FashionMNIST(str(tmp_path), train=True)
    (raw / "t10k-labels-idx1-ubyte").write_bytes(idx(np.array([4, 5, 6]))[:-1])
    with pytest.raises(ValueError, match="not a whole IDX file"):
        FashionMNIST(str(tmp_path), train=False)


def python2_batch(pixels, labels):
    """The opcodes of the published batches: Python 2's strings, and NumPy under its old module name."""

    def string(data):
        return b"T" + len(data).to_bytes(4, "little") + data

    dtype = (
        b"cnumpy\ndtype\n"
        + string(b"u1")
        + b"K\0K\1\x87R(K\3"
        + string(b"|")
        + b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
    )
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85" + string(b"b") + b"\x87R"
    array += b"(K\1K" + bytes([len(pixels)]) + b"M\0\x0c\x86" + dtype + b"\x89" + string(pixels.tobytes()) + b"tb"
    numbers = b"](" + b"".join(b"K" + bytes([label]) for label in labels) + b"e"
    return b"\x80\2}(" + string(b"data") + array + string(b"labels") + numbers + b"u."


@pytest.mark.parametrize("protocol", ["python2", 2, 4, 5])
def test_cifar10_reads_the_archives_layout(tmp_path, protocol):
    (folder := tmp_path / "cifar-10-batches-py").mkdir()
    pixels = np.zeros((2, 3072), np.uint8)
    pixels[1, 1024:2048] = 255
    for number in range(1, 6):
        labels = [0, number]
        if protocol == "python2":
            data = python2_batch(pixels, labels)
        else:
            data = pickle.dumps({b"data": pixels, b"labels": labels, b"batch_label": b""}, protocol)
        (folder / f"data_batch_{number}").write_bytes(data)
    dataset = CIFAR10(str(tmp_path), train=True)
    image, label = dataset[9]
    assert (len(dataset), image.shape, label) == (10, (3, 32, 32), 5)
    assert (image[1] > 0).all() and (image[[0, 2]] < 0).all()


def test_cifar10_calls_nothing_that_a_batch_names(tmp_path):
    class Intruder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "test_batch").write_bytes(pickle.dumps(Intruder()))
    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        CIFAR10(str(tmp_path), train=False)
    assert not (tmp_path / "made").exists()
