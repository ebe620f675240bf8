"""The error that a file's own JPEG compression can explain."""

import io
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, JpegImagePlugin

from rotex_cli.imaging.formats import pillow
from rotex_cli.imaging.orientation import FLIPS_X, FLIPS_Y, TRANSPOSES

DCT_SIZE = 8
MCU_SIZE = 16  # pixels; the period of the block grid under chroma subsampling
_FREQUENCIES = np.arange(DCT_SIZE)
DCT_MATRIX = (
    np.cos(np.outer(_FREQUENCIES, _FREQUENCIES + 0.5) * np.pi / DCT_SIZE)
    * np.sqrt(np.where(_FREQUENCIES, 2, 1) / DCT_SIZE)[:, None]
).astype(np.float32)


class JpegCodec(NamedTuple):
    """The encoder settings of a JPEG file, in the axes of the upright image."""

    tables: NDArray[np.int_]  # (components, 8, 8) quantization steps, luma first
    subsampling: int  # Pillow's code: 0 for 4:4:4, 2 for 4:2:0
    origin: tuple[int, int]  # (x, y) of the block grid, modulo `MCU_SIZE`

    @classmethod
    def read_header(cls, path: str) -> JpegCodec | None:
        """Return the settings of the JPEG file `path`; `None` unless it is 8-bit and lossy."""
        try:
            with pillow.override_pillow_limits(), JpegImagePlugin.JpegImageFile(path) as image:
                tables = np.array([image.quantization[layer[3]] for layer in image.layer])
                is_subsampled = len({layer[1:3] for layer in image.layer}) > 1
                orientation, size = pillow.read_orientation(image), image.size
        except OSError, SyntaxError, KeyError:
            return None
        tables = tables.reshape(-1, DCT_SIZE, DCT_SIZE)[:3].clip(1, 255)
        is_flipped = orientation in FLIPS_X, orientation in FLIPS_Y
        x, y = (np.multiply(size, is_flipped) % MCU_SIZE).tolist()
        if orientation in TRANSPOSES:
            tables, x, y = tables.swapaxes(1, 2), y, x
        return cls(tables, 2 * is_subsampled, (x, y))

    def _align_to_grid(self, pixels: NDArray, left: int, top: int) -> tuple[NDArray, int, int]:
        """Pad `pixels`, whose corner is at (`left`, `top`), so that it starts on the block grid."""
        x, y = (left - self.origin[0]) % MCU_SIZE, (top - self.origin[1]) % MCU_SIZE
        return np.pad(pixels, [(y, 0), (x, 0), (0, 0)], "edge"), x, y

    def simulate_compression(self, pixels: NDArray[np.uint8], left: int, top: int) -> NDArray:
        """Encode and decode (H, W, 1 or 3) `pixels` as if at (`left`, `top`) of the file."""
        padded, x, y = self._align_to_grid(pixels, left, top)
        image = Image.fromarray(padded if padded.shape[2] == 3 else padded[..., 0])
        tables = self.tables.reshape(len(self.tables), -1).tolist()
        image.save(buffer := io.BytesIO(), "JPEG", qtables=tables, subsampling=self.subsampling)
        return np.atleast_3d(np.asarray(Image.open(buffer)))[y:, x:]

    def compute_excess_energy(self, residual: NDArray[np.float32], left: int, top: int) -> float:
        """Return the energy of an (H, W) luma `residual` that quantization cannot have caused.

        Quantization moves a DCT coefficient by at most half its step, so the result is the sum of
        max(|coefficient| - step / 2, 0)^2 over the whole blocks.
        """
        aligned = residual[
            (self.origin[1] - top) % DCT_SIZE :, (self.origin[0] - left) % DCT_SIZE :
        ]
        rows, columns = (side // DCT_SIZE for side in aligned.shape)
        blocks = aligned[: rows * DCT_SIZE, : columns * DCT_SIZE]
        blocks = blocks.reshape(rows, DCT_SIZE, columns, DCT_SIZE).swapaxes(1, 2)
        excess = np.abs(DCT_MATRIX @ blocks @ DCT_MATRIX.T) - self.tables[0].astype(np.float32) / 2
        return float(np.square(excess.clip(0)).sum())
