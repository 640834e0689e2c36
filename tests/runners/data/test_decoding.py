import random

import numpy as np
import pytest
from PIL import Image

from scalemark_runners.data import decoding
from tests.data.packing import encoded

TURNED = Image.Exif()
TURNED[0x0112] = 6


def ramp(width, height):
    """Red grows to the right and green downwards, so any wrong crop, flip or channel shows."""
    red, green = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
    return np.dstack([red, green, np.full_like(red, 40)]).astype(np.uint8)


def decoded(content, draw=None):
    out = np.zeros((32, 32, 3), np.uint8)
    decoding.decode_into(out, content, draw)
    return out.astype(int)


def resized(pixels, left, top, width, height):
    crop = Image.fromarray(pixels[top : top + height, left : left + width])
    return np.array(crop.resize((32, 32), Image.Resampling.BILINEAR))


@pytest.mark.parametrize("size", [(500, 375), (100, 1000)])
def test_crops_are_distributed_like_torchvisions(size):
    torch = pytest.importorskip("torch")
    from scipy.stats import ks_2samp
    from torchvision.transforms import RandomResizedCrop

    torch.manual_seed(0)
    stock, image, draw = RandomResizedCrop(224), Image.new("L", size), random.Random(0)
    theirs = np.array([stock.get_params(image, stock.scale, stock.ratio) for _ in range(3000)])
    ours = np.array([decoding.random_box(*size, draw) for _ in range(3000)])
    assert ks_2samp(ours, theirs[:, [1, 0, 3, 2]]).pvalue.min() > 0.001


@pytest.mark.parametrize(
    "options",
    [
        {"format": "JPEG"},
        {"format": "JPEG", "progressive": True},
        {"format": "JPEG", "mode": "CMYK"},
        {"format": "JPEG", "mode": "L"},
        {"format": "JPEG", "exif": TURNED},
        {"format": "PNG", "mode": "RGBA"},
        {"format": "BMP"},
    ],
)
def test_odd_images_give_the_same_central_crop(options):
    pixels = ramp(240, 160)
    content = encoded(pixels, **options)
    if options.get("mode") == "L":
        pixels = np.dstack([pixels @ [0.299, 0.587, 0.114]] * 3).astype(np.uint8)
    assert np.abs(decoded(content) - resized(pixels, 50, 10, 140, 140)).mean() < 3


def test_sixteen_bit_grey_keeps_its_brightness():
    assert np.all(decoded(encoded(np.full((40, 40), 100 * 257, np.uint16))) == 100)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_training_crop_is_its_box_mirrored_half_the_time(format):
    pixels, mirrored = ramp(400, 300), 0
    content = encoded(pixels, format)
    for seed in range(60):
        expected = resized(pixels, *decoding.random_box(400, 300, random.Random(seed)))
        out = decoded(content, random.Random(seed))
        plain, mirror = (np.abs(out - expected[:, ::way]).mean() for way in (1, -1))
        assert min(plain, mirror) < 4
        mirrored += mirror < plain
    assert 18 < mirrored < 42


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 1), (3, 2)])
def test_tiny_and_thin_images_fill_the_output(shape):
    content = encoded(np.full((*shape, 3), 128, np.uint8), "JPEG")
    assert all(np.all(decoded(content, draw) == 128) for draw in (None, random.Random(0)))


def test_an_oversized_image_is_refused(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_IMAGE_PIXELS", 99)
    for format in ("JPEG", "PNG"):
        with pytest.raises(ValueError, match="10x10 is over the limit"):
            decoded(encoded(ramp(10, 10), format))
