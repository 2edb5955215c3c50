"""An image's content survives reading, or an error says why not."""

import numpy as np
import pytest
import torch
from PIL import Image

from mindgap import UserError
from mindgap.data.decoding import image_to_array, read_image
from mindgap.data.pixels import integer_images_to_bytes, to_bytes, to_fractions

RAMP = np.arange(1, 129).reshape(8, 16)


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_bytes_and_fractions(kind):
    values = np.arange(256, dtype=np.uint8)
    fractions = to_fractions(kind(values))
    assert np.array_equal(fractions, values / np.float32(255))
    assert to_fractions(fractions) is fractions
    assert np.asarray(to_bytes(fractions)).tobytes() == values.tobytes()
    assert to_bytes(kind(np.array([-0.1, np.nan, 1.1]))).tolist() == [0, 0, 255]


def test_only_whole_numbers_become_bytes():
    deep = np.arange(2**16).astype(np.uint16)
    assert np.array_equal(integer_images_to_bytes(deep), (deep / 257).round())
    assert integer_images_to_bytes(np.array([0.0, 255.0])).dtype == np.uint8
    for values in ([0.0, 1.0], [0.5, 200.0], [-1.0, 200.0], [0.0, 256.0]):
        assert integer_images_to_bytes(np.array(values)).dtype == np.float64


def write(root, first, second, suffix="tif", **options):
    for name, values in (("a", first), ("b", second)):
        (root / name).mkdir(parents=True)
        Image.fromarray(values).save(root / name / f"0.{suffix}", **options)


@pytest.mark.parametrize(
    "values",
    [RAMP.astype(np.float32), RAMP.astype(np.int32), (RAMP / 255).astype(np.float32), (RAMP * 257).astype(np.uint16)],
)
def test_deep_images_keep_their_content(values, tmp_path, load):
    write(tmp_path / "data", values, values * 0)
    assert np.array_equal(load("data").inputs[0, 0], RAMP)
    assert np.array_equal(image_to_array(read_image(tmp_path / "data/a/0.tif"), (1, 8, 16))[0], RAMP)


@pytest.mark.parametrize(
    ("first", "second", "dtype", "cause"),
    [
        (RAMP, RAMP, np.uint16, "brightest value is 128 of 65,535"),
        (RAMP / 50, RAMP / 50, np.float32, "brightest value is 2.56 of 255"),
        (RAMP, RAMP / 255, np.float32, "unclear which value is white"),
        (RAMP - 100, RAMP, np.int32, r"0\.tif: .* from -99 to 28"),
        (RAMP / 64 - 1, RAMP / 128, np.float32, "values run from"),
    ],
)
def test_content_that_would_be_lost_is_refused(first, second, dtype, cause, tmp_path, load):
    write(tmp_path / "data", first.astype(dtype), second.astype(dtype))
    for _ in ("decoded", "cached"):
        with pytest.raises(UserError, match=cause):
            load("data")


def test_16_bit_arrays(tmp_path, load):
    def read(values):
        np.savez(tmp_path / "a.npz", x=np.stack([values] * 2).astype(np.uint16), y=[0, 1])
        return load("a.npz").inputs[0, 0]

    assert np.array_equal(read(RAMP - 1), RAMP - 1)
    assert np.array_equal(read(RAMP * 257), RAMP)
    assert read(RAMP * 256 - 1).max() == 127
    for factor, levels in ((3, 2), (32, 17), (128, 65)):
        with pytest.raises(UserError, match=f"leaves {levels} of 256 grey levels"):
            read(RAMP * factor - 1)


@pytest.mark.parametrize("suffix", ["png", "webp", "tif", "jpg"])
def test_a_turned_image_has_the_shape_that_a_viewer_shows(suffix, tmp_path, load):
    exif, pixels = Image.Exif(), np.zeros((8, 16), np.uint8)
    pixels[:, :8], exif[0x0112] = 255, 6  # white on the left, which a viewer turns to the top
    write(tmp_path / "data", pixels, pixels, suffix, exif=exif)
    shown = load("data").inputs[0, 0]
    assert shown.shape == (16, 8)
    assert shown[:6].min() > 230 > 25 > shown[10:].max()
