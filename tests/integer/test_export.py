import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tinyq as tq
from tests.helpers import refused, small_mnist, train
from tests.integer.examples import EXAMPLES, example
from tinyq import nn

pytestmark = pytest.mark.host
STRICT = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"]
SANITIZED = ["-fsanitize=undefined", "-fno-sanitize-recover=all"]


def assert_c_agrees(integer, codes, folder, name="tinyq"):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    integer.to_c(folder, name)
    build = ["cc", *STRICT, *SANITIZED, "main.c", f"{name}.c", "-o", "predict"]
    subprocess.run(build, cwd=folder, check=True)
    run = subprocess.run(folder / "predict", input=codes.tobytes(), capture_output=True, check=True)
    printed = np.array([line.split() for line in run.stdout.replace(b":", b"").splitlines()], int)
    np.testing.assert_array_equal(printed[:, 0], integer.predict(codes))
    np.testing.assert_array_equal(printed[:, 1:], integer.scores(codes))


@pytest.mark.parametrize("name", EXAMPLES)
def test_c_gives_the_same_scores_bit_for_bit(name, tmp_path):
    model, inputs = example(name, count=200)
    integer = tq.integer.convert(model, inputs.shape[1:])
    extremes = (1000 * np.sign(inputs[:20] - inputs.mean())).clip(inputs.min(), inputs.max())
    assert_c_agrees(integer, integer.encode(np.concatenate([inputs, extremes])), tmp_path)


def test_c_takes_a_64_bit_accumulator_when_32_would_overflow(tmp_path):
    layer = nn.QuantLinear(70_000, 1, bits=8)
    layer.weight.assign(np.ones((1, 70_000)))
    assert_c_agrees(tq.integer.convert(layer, (70_000,)), np.full((1, 70_000), 255, "u1"), tmp_path)


def test_c_for_mnist_needs_no_float_heap_or_library(tmp_path):
    assert_c_agrees(tq.integer.convert(train().model), small_mnist().test_images[:50], tmp_path)
    source = (tmp_path / "tinyq.c").read_text() + (tmp_path / "tinyq.h").read_text()
    code = re.sub(r"/\*.*?\*/", "", source, flags=re.DOTALL)
    assert set(re.findall(r"#include (.*)", code)) == {'"tinyq.h"', "<stdint.h>", "<stddef.h>"}
    assert not re.search(r"float|double|alloc|\d\.\d", code)
    assert "int tinyq_predict(const uint8_t *input)" in code


@pytest.mark.parametrize("name", ["a b", "../up", "x*/", "x\n", "1st", "main", "é", "", None])
def test_a_name_that_is_no_identifier_is_refused_and_nothing_is_written(name, tmp_path):
    with refused("identifiers"):
        tq.integer.convert(nn.QuantLinear(2, 2), (2,)).to_c(tmp_path, name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["layer", "int", "weights_0"])
def test_any_identifier_works_and_a_layers_name_stays_in_its_comment(name, tmp_path):
    integer = tq.integer.convert(nn.QuantLinear(2, 2), (2,))
    vars(integer._layers[0])["name"] = "*/\n#error out ??/"  # as a packed file could give it
    assert_c_agrees(integer, np.uint8([[1, 200]]), tmp_path, name)


def test_a_projects_own_files_are_never_replaced(tmp_path):
    integer = tq.integer.convert(nn.QuantLinear(2, 2), (2,))
    (tmp_path / "main.c").write_text("mine")
    for _ in range(2):
        assert [path.name for path in integer.to_c(tmp_path)] == ["tinyq.c", "tinyq.h"]
    (tmp_path / "net.h").write_text("mine")
    with refused("not written by tinyq"):
        integer.to_c(tmp_path, "net")
    assert (tmp_path / "main.c").read_text() == (tmp_path / "net.h").read_text() == "mine"


def onnx_logits(model, inputs, path):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    tq.integer.to_onnx(model, path, inputs.shape[1:])
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    kinds = {constant.name: constant.data_type for constant in graph.initializer}
    stored = {kinds.get(n.input[0]) for n in graph.node if n.op_type == "DequantizeLinear"} - {None}
    assert {onnx.TensorProto.UINT4, onnx.TensorProto.UINT8} >= stored != set()
    session = runtime.InferenceSession(path)
    return np.concatenate([session.run(None, {"input": x})[0] for x in (inputs[:1], inputs[1:])])


@pytest.mark.parametrize("name", EXAMPLES)
def test_onnxruntime_gives_the_same_logits(name, tmp_path):
    model, inputs = example(name)
    errors = np.abs(onnx_logits(model, inputs, tmp_path / "model.onnx") - model(inputs).numpy())
    assert (errors.max(axis=1) < 1e-3).mean() > 0.99


@pytest.mark.parametrize("bits", [4, 8])
def test_onnxruntime_and_the_integers_agree_on_all_test_images(bits, tmp_path):
    model, pixels = train(bits=bits).model, tq.data.mnist().test_images
    inputs = pixels / np.float32(255)
    labels = model(inputs).numpy().argmax(axis=1)
    assert (onnx_logits(model, inputs, tmp_path / "m.onnx").argmax(axis=1) != labels).sum() <= 10
    assert (tq.integer.convert(model).predict(pixels) != labels).sum() <= 10


def test_without_onnx_the_message_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with refused(r"\.\[onnx\]", ImportError):
        tq.integer.to_onnx(nn.QuantLinear(2, 2), tmp_path / "model.onnx", (2,))
