"""A method that kills its process on one image, as a faulty decoder would."""

import os
import signal

from rotex_cli.features.classical.edge import Edge


class CrashingEdge(Edge):
    FATAL_HEIGHT = 13

    def extract(self, image):
        if len(image.gray) == self.FATAL_HEIGHT:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().extract(image)
