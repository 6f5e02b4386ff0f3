"""Finding a data set in a folder of IDX files, or in a Keras-style .npz."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tinyq.backend import Array
from tinyq.data.dataset import Dataset
from tinyq.data.idx import read_idx
from tinyq.errors import BadValueError
from tinyq.files import PathLike, as_path, blaming, read_npz, reading

_PARTS = [(split, content) for split in ("train", "test") for content in ("images", "labels")]
_KERAS_NAMES = ("x_train", "y_train", "x_test", "y_test")
_IDX_NAME = re.compile(
    r"(?P<prefix>.*?)(?P<split>train|t10k|test)[-_. ](?P<content>images|labels)"
    r"([-_. ]idx\d?)?([-_. ]?ubyte)?( ?\(\d+\))?(\.gz)*",
    re.IGNORECASE,
)
_FROM_ARRAYS = (
    "tq.data.load reads a folder of four IDX files, or a Keras .npz. Read anything else into "
    "arrays, and write tq.data.Dataset(train_images, train_labels, test_images, test_labels)."
)


def mnist() -> Dataset:
    """MNIST, by LeCun, Cortes and Burges. It is inside the package: nothing is downloaded."""
    return load(Path(__file__).parent / "mnist_files")


def load(path: PathLike) -> Dataset:
    """Read a folder of IDX files, which may lie up to three folders down, or a Keras .npz."""
    path = as_path(path)
    arrays = _read_folder(path) if path.is_dir() else _read_keras(path)
    with blaming(path, "a data set"):
        return Dataset(*arrays)


def _read_keras(path: Path) -> list[Array]:
    with reading(path, "a data set") as file:
        if file.read(2) != b"PK":
            raise BadValueError(f"it is neither a folder nor an .npz. {_FROM_ARRAYS}")
        file.seek(0)
        try:
            arrays = read_npz(file)
        except BadValueError as error:
            raise BadValueError(f"{error} {_FROM_ARRAYS}") from None
        if sorted(name.lower() for name in arrays if name.lower() in _KERAS_NAMES) != sorted(
            _KERAS_NAMES
        ):
            raise BadValueError(f"it has {[*arrays]}, not {[*_KERAS_NAMES]}. {_FROM_ARRAYS}")
    arrays = {name.lower(): array for name, array in arrays.items()}
    return [arrays[name] for name in _KERAS_NAMES]


def _read_folder(folder: Path) -> list[Array]:
    with blaming(folder, "a data set"):
        prefix, files = _find_set(folder)
    arrays = [_read_copies(files[part], content=part[1]) for part in _PARTS]
    if prefix.startswith("emnist"):  # EMNIST stores its images column by column
        return [np.ascontiguousarray(a.swapaxes(1, 2)) if a.ndim == 3 else a for a in arrays]
    return arrays


def _find_set(folder: Path) -> tuple[str, dict[tuple[str, str], list[Path]]]:
    sets: dict[tuple[Path, str], dict[tuple[str, str], list[Path]]] = {}
    for path in _visible_files(folder, depth=3):
        if name := _IDX_NAME.fullmatch(path.name):
            prefix, split, content = map(str.lower, name.groups()[:3])
            home = path.parent
            if _IDX_NAME.fullmatch(home.name) or home.name.lower() in ("train", "test"):
                home = home.parent  # some unpackers make a folder for each file
            files = sets.setdefault((home, prefix), defaultdict(list))
            files["train" if split == "train" else "test", content].append(path)
    if not sets:
        raise BadValueError(f"it has no file named like train-images-idx3-ubyte. {_FROM_ARRAYS}")
    if len(sets) > 1:
        found = ", ".join(f"{home / (prefix + '*')}" for home, prefix in sets)
        raise BadValueError(f"it holds several ({found}). Give a folder that holds one.")
    (((_, prefix), files),) = sets.items()
    if missing := [" ".join(part) for part in _PARTS if part not in files]:
        raise BadValueError(f"it has no IDX file of {' or '.join(missing)}.")
    return prefix, files


def _visible_files(folder: Path, depth: int) -> Iterator[Path]:
    for path in sorted(folder.glob("[!.]*")):
        if path.is_file():
            yield path
        elif depth and path.is_dir():
            yield from _visible_files(path, depth - 1)


def _read_copies(paths: list[Path], content: str) -> Array:
    """torchvision keeps each file both packed and unpacked. They must agree."""
    array = read_idx(paths[0], content)
    for path in paths[1:]:
        if not np.array_equal(array, read_idx(path, content)):
            raise BadValueError(f"{paths[0]} and {path} differ. Move the one you do not mean away.")
    return array
