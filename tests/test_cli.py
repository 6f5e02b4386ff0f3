import inspect
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import tinyq as tq
from tests.helpers import small_mnist, train
from tinyq.autodiff.ops import Tanh
from tinyq.cli import main

pytestmark = pytest.mark.host


@pytest.fixture
def tinyq(capsys, tmp_path, monkeypatch):
    """Run a command in an empty folder, and return its exit status, output and errors."""
    monkeypatch.chdir(tmp_path)
    return lambda line: (main(line.split()), *capsys.readouterr())


@pytest.fixture
def saved(tmp_path):
    tq.save(train().model, tmp_path / "model.npz")
    Image.fromarray(255 - small_mnist().test_images[0]).resize((90, 90)).save(tmp_path / "7.png")


def test_train_passes_its_flags_on_and_saves(tinyq):
    flags = "--quantizer ste --bits 3 --act-bits 5 --hidden 16 8 --epochs 1 --train-size 500"
    status, output, _ = tinyq(f"train {flags} --no-augment --seed 2 --save out")
    expected = tq.train_mnist(
        "ste", 3, act_bits=5, hidden=(16, 8), epochs=1, train_size=500, augment=False, seed=2
    )
    assert status == 0
    assert f"test accuracy  {expected.accuracy:.2%}" in output
    np.testing.assert_array_equal(
        tq.load("out")[1].weight_codes(), expected.model[1].weight_codes()
    )


def test_python_m_tinyq_lists_a_flag_for_each_argument():
    text = subprocess.check_output([sys.executable, "-m", "tinyq", "train", "--help"], text=True)
    for name in inspect.signature(tq.train_mnist).parameters:
        assert f"--{name.replace('_', '-')}" in text


def test_gradcheck_prints_a_table_and_fails_on_a_wrong_gradient(tinyq, monkeypatch):
    status, output, _ = tinyq("gradcheck")
    rows = {line.split()[0]: line for line in output.splitlines()}
    assert status == 0
    assert ("surrogate" in rows["LSQPlusFunction"], "forward" in rows["Tanh"]) == (True, True)
    monkeypatch.setattr(Tanh, "backward", lambda self, grad: {"x": grad})
    status, output, _ = tinyq("gradcheck")
    assert (status, output.count("FAILED")) == (1, 1)


@pytest.mark.usefixtures("saved")
def test_summary_export_and_predict(tinyq, tmp_path):
    assert "of 16" in tinyq("summary model.npz")[1]
    status, output, _ = tinyq("export model.npz --format packed")
    sizes = [(tmp_path / name).stat().st_size for name in ("model.npz", "model.packed.npz")]
    assert status == 0
    assert all(f"{size:,} B" in output for size in sizes)
    assert "accumulator" in tinyq("summary model.packed.npz")[1]
    for model in ("model.npz", "model.packed.npz"):
        assert tinyq(f"predict {model} 7.png")[1].startswith("7.png: 7 (")
    assert len(tinyq("predict model.npz 7.png --show")[1].splitlines()) == 29
    assert tinyq("export model.packed.npz --format c -o firmware --name digits")[0] == 0
    assert "digits_predict" in (tmp_path / "firmware/digits.h").read_text()


@pytest.mark.usefixtures("saved")
def test_export_to_onnx(tinyq):
    onnx = pytest.importorskip("onnx")
    assert tinyq("export model.npz --format onnx")[0] == 0
    assert onnx.load("model.onnx").graph.output[0].name == "logits"


@pytest.mark.usefixtures("saved")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --bits 12", "from 2 to 8"),
        ("train --save nowhere/model", "does not exist"),
        ("train --save models/", "Name a file"),
        ("summary ~nobody-here/model", "does not exist"),
        ("export model.npz -o " + "long" * 80, "too long"),
        ("train --data 7.png", "Dataset"),
        ("summary missing.npz", "missing.npz does not exist"),
        ("summary 7.png", "not an .npz"),
        ("summary .", "directory"),
        ("predict model.npz model.npz 7.png", "not a PNG"),
        ("export model.npz -o model.npz", "would replace"),
        ("export model.npz --format c --name a;b", "identifiers"),
    ],
)
def test_an_error_is_one_line_and_a_failing_status(tinyq, line, message):
    status, _, errors = tinyq(line)
    assert (status, len(errors.splitlines())) == (1, 1)
    assert message in errors
