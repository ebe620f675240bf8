"""The `rotex` logger, which carries warnings and notices."""

import logging

logger = logging.getLogger("rotex")
