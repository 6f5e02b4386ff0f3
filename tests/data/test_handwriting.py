import numpy as np
import pytest
from PIL import Image, ImageDraw

import tinyq as tq
from tests.helpers import count_refusals, refused, small_mnist, train

pytestmark = pytest.mark.host


def ink(index):
    """A test digit, enlarged and far off centre on a wide page, from 0 to 1."""
    page = Image.new("L", (400, 300))
    digit = Image.fromarray(small_mnist().test_images[index])
    page.paste(digit.resize((168, 168), Image.Resampling.BICUBIC), (220, 10))
    return np.asarray(page) / 255


def photo(ink):
    """Dark ink on grey paper, with a shadow across it, grain and a speck."""
    light = np.linspace(0.75, 0.35, ink.shape[1]) * (1 - 0.8 * ink)
    light[250:253, 30:33] = 0.1
    light += np.random.default_rng(0).normal(0, 0.012, ink.shape)
    return Image.fromarray(np.uint8(255 * light.clip(0, 1))).convert("RGB")


def transparent(ink, shade):
    layers = np.dstack([np.full(ink.shape, shade)] * 3 + [255 * ink])
    return Image.fromarray(np.uint8(layers))


def save_sideways(ink, path):
    orientation = Image.Exif()
    orientation[0x0112] = 6  # as a phone that is held upright writes it
    photo(ink).rotate(90, expand=True).save(path, "JPEG", exif=orientation)


WRITERS = {
    "white on black": lambda ink, path: Image.fromarray(np.uint8(255 * ink)).save(path, "PNG"),
    "photo": lambda ink, path: photo(ink).save(path, "JPEG"),
    "large CMYK": lambda ink, path: (
        photo(ink).resize((1600, 1200)).convert("CMYK").save(path, "JPEG")
    ),
    "small palette": lambda ink, path: photo(ink).resize((100, 75)).quantize(64).save(path, "PNG"),
    "16 bits": lambda ink, path: Image.fromarray(np.uint16(60000 * (1 - ink))).save(path, "PNG"),
    "black on nothing": lambda ink, path: transparent(ink, 0).save(path, "PNG"),
    "white on nothing": lambda ink, path: transparent(ink, 255).save(path, "PNG"),
    "sideways": save_sideways,
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_digit_comes_back_as_mnist_had_it(tmp_path, write):
    for index in range(4):
        write(ink(index), tmp_path / "digit")
        digit, original = tq.data.read_digit(tmp_path / "digit"), small_mnist().test_images[index]
        assert (digit.shape, digit.dtype) == ((28, 28), np.uint8)
        assert np.corrcoef(digit.ravel(), original.ravel())[0, 1] > 0.75
        assert max(np.ptp(places) + 1 for places in np.nonzero(digit)) == 20
        for profile in (digit.sum(axis=0), digit.sum(axis=1)):
            assert np.average(np.arange(28), weights=profile) == pytest.approx(14, abs=0.6)


def test_a_thin_pen_is_thickened_enough_for_a_model(tmp_path):
    model, page = train(augment=True, epochs=4).model, Image.new("L", (900, 900), 255)
    ImageDraw.Draw(page).line([(250, 200), (620, 190), (400, 750)], fill=0, width=3)
    page.save(tmp_path / "seven.png")
    assert model(tq.data.read_digit(tmp_path / "seven.png")[None] / 255).numpy().argmax() == 7


def test_a_blank_page_and_other_formats_are_refused(tmp_path):
    Image.new("L", (50, 50), 200).save(tmp_path / "blank.png")
    photo(ink(0)).save(tmp_path / "digit.bmp")
    with refused(r"blank\.png.*looks blank"):
        tq.data.read_digit(tmp_path / "blank.png")
    with refused(r"digit\.bmp.*not a PNG or a JPEG"):
        tq.data.read_digit(tmp_path / "digit.bmp")


@pytest.mark.parametrize("name", ["digit.png", "digit.jpg"])
def test_a_damaged_image_is_refused_by_name_or_still_an_image(tmp_path, name):
    photo(ink(0)).resize((60, 45)).save(tmp_path / name)

    def check():
        assert tq.data.read_digit(tmp_path / name).shape == (28, 28)

    assert count_refusals(tmp_path / name, check, count=60) > 10


ROWS, COLUMNS = np.mgrid[:600, :800]
LIGHTS = {
    "lamp": 0.45 + 0.7 * np.exp(-((COLUMNS - 400) ** 2 + (ROWS - 300) ** 2) / (2 * 175**2)),
    "vignette": 1 - 2e-6 * ((COLUMNS - 400) ** 2 + (ROWS - 300) ** 2),
    "sunlit corner": np.where((COLUMNS > 600) & (ROWS > 400), 1.2, 0.7),
    "a phone's shadow": np.where((abs(COLUMNS - 600) < 125) & (ROWS > 350), 0.6, 1),
}


def read(page, tmp_path):
    page.save(tmp_path / "digit.png")
    return tq.data.read_digit(tmp_path / "digit.png").ravel()


@pytest.mark.parametrize("light", LIGHTS.values(), ids=LIGHTS)
def test_light_and_shade_are_not_taken_for_ink(tmp_path, light):
    page = Image.new("L", (800, 600), 200)
    ImageDraw.Draw(page).line([(310, 175), (490, 175), (375, 425)], fill=50, width=3)
    lit = Image.fromarray(np.uint8(np.asarray(page) * light))
    assert np.corrcoef(read(lit, tmp_path), read(page, tmp_path))[0, 1] > 0.9


@pytest.mark.parametrize("paper", ["white", (0, 0, 0, 0)])
def test_a_bold_digit_may_fill_the_frame(tmp_path, paper):
    page = Image.new("RGBA", (300, 300), paper)
    ImageDraw.Draw(page).ellipse((100, 90, 189, 209), outline="black", width=22)
    cropped = page.crop((100, 90, 190, 210))
    assert np.corrcoef(read(cropped, tmp_path), read(page, tmp_path))[0, 1] > 0.95
