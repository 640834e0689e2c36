import cv2
import numpy as np
import pytest

from scalemark_runners.data import jpeg


def encode(*options):
    pixels = np.random.default_rng(0).integers(0, 256, (200, 90, 3), np.uint8)
    return cv2.imencode(".jpg", pixels, options)[1].tobytes()


def decode(encoded):
    return cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR)


@pytest.mark.parametrize("rows", [1, 16, 77, 168])
def test_stopping_early_gives_the_same_pixels_and_no_warning(rows, capfd):
    whole = encode()
    top = decode(jpeg.top_rows(whole, jpeg.read_header(whole), rows))
    assert len(top) < 200
    assert np.array_equal(top[:rows], decode(whole)[:rows])
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("option", [cv2.IMWRITE_JPEG_PROGRESSIVE, cv2.IMWRITE_JPEG_RST_INTERVAL])
def test_a_jpeg_whose_rows_are_not_in_one_run_is_left_whole(option):
    whole = encode(option, 1)
    assert jpeg.top_rows(whole, jpeg.read_header(whole), 20) == whole
