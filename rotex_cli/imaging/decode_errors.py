"""Translation of exceptions into `UnreadableImageError`.

Only a decoder's error is attributed to the file and stored in the index. Any other cause is
transient: the file is retried on every update.
"""

import contextlib
import importlib
import re
from collections.abc import Iterator
from typing import Any

from rotex_cli.errors import RotexError, UnreadableImageError, describe_error

TRUNCATED_FILE = "the file is truncated; copy it again"
# How decoders describe a valid feature that they lack.
UNSUPPORTED_FEATURE = re.compile(
    r"unsupported|not supported(?! between)|unimplemented|not implemented|unrecogni[sz]ed mode",
    re.IGNORECASE,
)


def import_extra(module: str, format_name: str, distribution: str, extra: str) -> Any:
    """Import an optional decoder, or raise a transient error with the install command."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UnreadableImageError(
            f"{format_name} needs an extra; "
            f"run: pip install {distribution} (or 'rotex-cli[{extra}]')",
            transient=True,
        ) from None


@contextlib.contextmanager
def translate_system_errors() -> Iterator[None]:
    """Report failures of memory allocation, imports and the file system as transient."""
    try:
        yield
    except MemoryError:
        raise UnreadableImageError("not enough memory to read it", transient=True) from None
    except ImportError as error:
        message = f"a library failed to load ({describe_error(error)}); reinstall rotex-cli"
        raise UnreadableImageError(message, transient=True) from None
    except OSError as error:
        if not error.errno:  # Pillow raises OSError, with no errno, for corrupt data
            raise
        message = f"{describe_error(error)}; check the path"
        raise UnreadableImageError(message, transient=True) from None


@contextlib.contextmanager
def translate_decoder_errors() -> Iterator[None]:
    """Attribute a decoder's exception to the file."""
    try:
        with translate_system_errors():
            yield
    except RotexError:
        raise
    except Exception as error:  # decoders raise many types
        reason = describe_error(error)
        if isinstance(error, NotImplementedError) or UNSUPPORTED_FEATURE.search(reason):
            message = f"unsupported variant of its format ({reason}); convert it to PNG or TIFF"
        else:
            message = f"damaged ({reason}); copy or save it again"
        raise UnreadableImageError(message) from None


@contextlib.contextmanager
def translate_conversion_errors() -> Iterator[None]:
    """Report a failure to convert successfully decoded samples as transient."""
    try:
        with translate_system_errors():
            yield
    except RotexError:
        raise
    except Exception as error:
        message = f"rotex cannot convert its samples ({describe_error(error)}); save it as PNG"
        raise UnreadableImageError(message, transient=True) from None
