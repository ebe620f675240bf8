"""The complex spectrum of a real image, by OpenCV, which is imported only when it is needed."""

import numpy as np
from numpy.typing import NDArray


def compute_full_spectrum(frame: NDArray[np.float32]) -> NDArray[np.complex64]:
    """Return `np.fft.fft2(frame)` for an (H, W) frame with H > 1, and an even W > 2.

    Mirroring OpenCV's packed output takes half the time of its `DFT_COMPLEX_OUTPUT`.
    """
    import cv2

    height, width = frame.shape
    spectrum, half = np.empty((height, width), np.complex64), width // 2
    parts = spectrum[..., None].view(np.float32)
    # The packed format has complex columns between a first and a last one of real transforms.
    packed = cv2.dft(frame, spectrum.view(np.float32)[:, 1 : width + 1])
    for column, values in (0, packed[:, :1]), (half, packed[:, -1:]):
        real_column = cv2.idft(values, flags=cv2.DFT_SCALE | cv2.DFT_REAL_OUTPUT)
        parts[:, column] = cv2.dft(real_column, flags=cv2.DFT_COMPLEX_OUTPUT)[:, 0]
    for rows in slice(1), slice(1, None):
        cv2.flip(parts[rows, 1:half], -1, parts[rows, half + 1 :])
    np.conjugate(spectrum[:, half + 1 :], out=spectrum[:, half + 1 :])
    return spectrum
