"""Writing generated images."""

import io
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rotex_cli.errors import OutputError, describe_error
from rotex_cli.files import open_replacement


def save_png(path: Path, pixels: NDArray[np.uint8]) -> None:
    """Write a PNG atomically. Raise `OutputError` if `path` exists with other contents."""
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "PNG", compress_level=1)
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with open_replacement(path) as file:
                file.write(encoded.getvalue())
        elif path.read_bytes() != encoded.getvalue():
            raise OutputError(
                f"{path} already exists with other contents; choose an empty directory"
            )
    except OSError as error:
        raise OutputError(
            f"cannot write {path}: {describe_error(error)}; choose another directory"
        ) from None
