"""`outliers --calibrate`: what each threshold does to known rejects and to good images."""

import itertools
import math
import os
from collections.abc import Sequence

import numpy as np

from rotex_cli.errors import InsufficientDataError
from rotex_cli.pipelines.outliers.results import Inspection, OperatingPoint

STEPS_PER_UNIT = 100
GOOD_QUANTILES = 0.5, 0.8, 0.9, 0.95, 0.98, 1
REJECT_QUANTILES = 0, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9


def compute_operating_points(
    rejects: Sequence[Inspection], good: Sequence[Inspection], threshold: float
) -> list[OperatingPoint]:
    """Return a row for `threshold` and for a range of others, in ascending order.

    The range includes the lowest threshold that flags no good image, and the highest that catches
    every reject. An image that is in both sequences counts as a reject.
    """
    reject_files = {(os.path.realpath(row.path), row.page) for row in rejects}
    good = [row for row in good if (os.path.realpath(row.path), row.page) not in reject_files]
    if not rejects or not good:
        raise InsufficientDataError(
            f"--calibrate needs both rejects and other, good images, and has {len(rejects)} and "
            f"{len(good)}; name the rejects with --calibrate, and the good images as arguments"
        )
    reject_scores, good_scores = (np.array([row.score for row in rows]) for rows in (rejects, good))
    steps = itertools.chain(
        (math.ceil(q * STEPS_PER_UNIT) for q in np.quantile(good_scores, GOOD_QUANTILES)),
        (math.ceil(q * STEPS_PER_UNIT) - 1 for q in np.quantile(reject_scores, REJECT_QUANTILES)),
    )
    return [
        OperatingPoint(
            value,
            int((reject_scores > value).sum()),
            len(rejects),
            int((good_scores > value).sum()),
            len(good),
        )
        for value in sorted({threshold, *(max(step, 0) / STEPS_PER_UNIT for step in steps)})
    ]
