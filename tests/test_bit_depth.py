"""Image files of more than 8 bits a channel."""

import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import fmlab
from fmlab import open_dataset
from fmlab.datasets import prepare
from tests.helpers import TINY

LEVELS = np.arange(256).reshape(16, 16)


def write_png(path, values):
    """16-bit H x W x C values, which Pillow cannot write in colour."""
    height, width, channel_count = values.shape
    colour_type = {2: 4, 3: 2, 4: 6}[channel_count]
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 16, colour_type, 0, 0, 0),
        b"IDAT": zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)),
        b"IEND": b"",
    }
    body = b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in chunks.items()
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + body)


def write_tiff(path, values, compress=False):
    """H x W x C values of a 16-bit dtype, in that dtype's byte order and sign."""
    height, width, channel_count = values.shape
    order = values.dtype.str[0]
    pixels = zlib.compress(values.tobytes()) if compress else values.tobytes()
    tags = {256: width, 257: height, 258: 16, 259: 8 if compress else 1, 262: 2 if channel_count == 3 else 1}
    tags |= {273: 8, 277: channel_count, 278: height, 279: len(pixels), 339: 2 if values.dtype.kind == "i" else 1}
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(pixels))
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    path.write_bytes(header + pixels + struct.pack(f"{order}H", len(tags)) + entries + bytes(4))


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("scale, offset", [(1, 0), (16, 0), (256, 0), (1, 30_000)])
def test_greyscale_keeps_all_256_levels(tmp_path, suffix, scale, offset):
    Image.fromarray((LEVELS * scale + offset).astype(np.uint16)).save(tmp_path / f"scan.{suffix}")
    np.testing.assert_array_equal(open_dataset(tmp_path).train.rows[0, ..., 0], LEVELS)


def test_signed_values_keep_all_256_levels(tmp_path):
    write_tiff(tmp_path / "scan.tif", (LEVELS[..., None] * 8 - 1000).astype("<i2"))
    data = open_dataset(tmp_path)
    np.testing.assert_array_equal(data.train.rows[0, ..., 0], LEVELS)
    assert "-1,000 to 1,040" in data.notes[0]


@pytest.mark.parametrize("encoding", ["png", "<u2", ">u2", "deflate"])
def test_12_bit_colour_keeps_all_256_levels(tmp_path, encoding):
    expected = np.stack([LEVELS, LEVELS.T, 255 - LEVELS], axis=2)
    if encoding == "png":
        write_png(tmp_path / "scan.png", expected * 16)
    else:
        compress = encoding == "deflate"
        write_tiff(tmp_path / "scan.tif", (expected * 16).astype("<u2" if compress else encoding), compress)
    np.testing.assert_array_equal(open_dataset(tmp_path).train.rows[0], expected)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_alpha_is_outside_the_value_range(tmp_path, channel_count):
    is_opaque = LEVELS != 7
    write_png(tmp_path / "scan.png", np.stack([LEVELS * 16] * channel_count + [is_opaque * 65535], axis=2))
    np.testing.assert_array_equal(open_dataset(tmp_path).train.rows[0, ..., 2], np.where(is_opaque, LEVELS, 255))


def test_one_scale_covers_the_set_and_is_in_the_summary(tmp_path):
    Image.new("L", (8, 8), 77).save(tmp_path / "0.png")
    for index, value in enumerate([1024, 0, 4095], 1):
        Image.fromarray(np.full((8, 8), value, np.uint16)).save(tmp_path / f"{index}.png")
    assert open_dataset(tmp_path).train.rows[:, 0, 0, 0].tolist() == [77, 64, 0, 255]
    assert "values 0 to 4,095" in fmlab.plan(tmp_path, net=TINY, steps=1, batch_size=2).text


def test_an_interrupted_preparation_keeps_its_scale(tmp_path, monkeypatch):
    for index in range(6):
        Image.fromarray(np.full((8, 8), 4095 - 800 * index, np.uint16)).save(tmp_path / f"{index}.png")
    expected = open_dataset(tmp_path)
    shutil.rmtree(expected.source)

    def interrupt_fourth_image(progress, done):
        if progress.task == "Preparing" and done == 4:
            raise KeyboardInterrupt
        return True

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(prepare.Progress, "update", interrupt_fourth_image)
        open_dataset(tmp_path)
    resumed = open_dataset(tmp_path)
    assert (resumed.fingerprint, resumed.notes) == (expected.fingerprint, expected.notes)
