"""An image's content survives reading, or an error says why not."""

import numpy as np
import pytest
from PIL import Image

from mindgap import UserError
from mindgap.data.decoding import as_array, read_image

RAMP = np.arange(1, 129).reshape(8, 16)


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
    assert np.array_equal(as_array(read_image(tmp_path / "data/a/0.tif"), (1, 8, 16))[0], RAMP)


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


def test_16_bit_arrays(tmp_path, load, capsys):
    def read(values):
        np.savez(tmp_path / "a.npz", x=np.stack([values] * 2).astype(np.uint16), y=[0, 1])
        return load("a.npz").inputs[0, 0]

    assert np.array_equal(read(RAMP - 1), RAMP - 1)
    assert np.array_equal(read(RAMP * 257), RAMP)
    assert read(RAMP * 32 - 1).max() == 16
    assert "leaves 17 of 256 grey levels" in capsys.readouterr().err
    with pytest.raises(UserError, match="brightest value is 384"):
        read(RAMP * 3)


@pytest.mark.parametrize("suffix", ["png", "webp", "tif", "jpg"])
def test_a_turned_image_has_the_shape_that_a_viewer_shows(suffix, tmp_path, load):
    exif, pixels = Image.Exif(), np.zeros((8, 16), np.uint8)
    pixels[:, :8], exif[0x0112] = 255, 6  # white on the left, which a viewer turns to the top
    write(tmp_path / "data", pixels, pixels, suffix, exif=exif)
    shown = load("data").inputs[0, 0]
    assert shown.shape == (16, 8)
    assert shown[:6].min() > 230 > 25 > shown[10:].max()
