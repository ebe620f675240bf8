"""Locating, downloading, hashing and reading a model's two files.

A model is an absolute path to a directory, or a repository name on the Hugging Face hub, which is
looked up in the hub's cache. Only `download_model` uses the network.
"""

import contextlib
import functools
import hashlib
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rotex_cli.errors import MissingDependencyError, RotexError, describe_error
from rotex_cli.features.dino.network import Network

FILE_NAMES = CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
FLOAT_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
BACKBONE_PREFIX = "dinov2."  # of the tensor names, in a model with a classification head


def find_model_directory(model: str) -> Path | None:
    """Return the local directory that holds both files of `model`, or None."""
    directories = [Path(model)]
    if not os.path.isabs(model):
        # The cache layout is documented. Importing `try_to_load_from_cache` loads an HTTP client,
        # which would slow every query.
        from huggingface_hub.constants import HF_HUB_CACHE

        repository = Path(HF_HUB_CACHE, f"models--{model.replace('/', '--')}")
        directories = sorted(repository.glob("snapshots/*"))
        with contextlib.suppress(OSError):
            directories.insert(0, repository / "snapshots" / (repository / "refs/main").read_text())
    for directory in directories:
        if all(os.path.isfile(directory / name) for name in FILE_NAMES):
            return directory
    return None


def download_model(model: str) -> None:
    """Download `model` into the hub's cache, unless its configuration is not that of a DINOv2."""
    from huggingface_hub import hf_hub_download, hf_hub_url
    from huggingface_hub.constants import HF_HUB_ETAG_TIMEOUT
    from huggingface_hub.utils import build_hf_headers, http_backoff

    logging.getLogger("rotex").info("downloading %s from the Hugging Face hub", model)
    try:
        # Retry HTTP 429 and 5xx, but fail at once without a network, where a download would retry.
        http_backoff(
            "HEAD",
            hf_hub_url(model, WEIGHTS_FILE),
            retry_on_exceptions=(),
            headers=build_hf_headers(),
            timeout=HF_HUB_ETAG_TIMEOUT,
            follow_redirects=False,
        )
        _read_config(Path(hf_hub_download(model, CONFIG_FILE)))
        hf_hub_download(model, WEIGHTS_FILE)
    except RotexError:
        raise
    except Exception as error:  # the client raises both its own types and its HTTP library's
        cause = describe_error(error.__cause__ or error).split(". ")[0]
        raise MissingDependencyError(
            f"cannot download {model} ({cause}); check the name and the connection, or put its "
            f"{CONFIG_FILE} and {WEIGHTS_FILE} in a directory and add `--set dino.model=DIR`"
        ) from None


def get_weights_sha256(directory: Path) -> str:
    """Return the SHA-256 of the weights file, cached on disk by the file's stat signature."""
    from huggingface_hub.constants import HF_ASSETS_CACHE

    path = (directory / WEIGHTS_FILE).resolve()
    status = path.stat()
    signature = path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    cache_key = hashlib.sha256(ascii(signature).encode()).hexdigest()
    return _compute_cached_sha256(path, Path(HF_ASSETS_CACHE, "rotex", cache_key))


@functools.cache
def _compute_cached_sha256(path: Path, cache_path: Path) -> str:
    with contextlib.suppress(OSError, ValueError):
        if len(digest := bytes.fromhex(cache_path.read_text())) == hashlib.sha256().digest_size:
            return digest.hex()
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    with contextlib.suppress(OSError):  # a read-only cache only costs time
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        cache_path.write_text(digest.hex())
    return digest.hex()


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
        is_supported = config["model_type"] == "dinov2" and config["hidden_act"] == "gelu"
    except ValueError, KeyError, TypeError:
        is_supported = False
    if not is_supported:
        raise MissingDependencyError(
            f"{path} does not have model_type 'dinov2' and hidden_act 'gelu'; "
            "set dino.model to a DINOv2 model without registers"
        )
    return config


def _read_tensors(path: Path) -> dict[str, NDArray[np.float32]]:
    """Return the floating-point tensors of a safetensors file. The network uses no others.

    The format is the length of a JSON header, the header, and the tensor data. The safetensors
    library copies every tensor; these are views of a memory map, which all workers share.
    """
    data = np.asarray(np.memmap(path, np.uint8, "r"))
    data_start = 8 + int(data[:8].view("<u8")[0])
    if data_start > len(data):
        raise ValueError("the header is truncated")
    header = json.loads(data[8:data_start].tobytes())
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if dtype := FLOAT_DTYPES.get(entry["dtype"]):
            values = data[data_start:][slice(*entry["data_offsets"])].view(dtype)
            if entry["dtype"] == "BF16":  # the upper half of a float32
                values = (values.astype(np.uint32) << 16).view(np.float32)
            values = np.require(values, np.float32, "A")
            tensors[name.removeprefix(BACKBONE_PREFIX)] = values.reshape(entry["shape"])
    return tensors


@contextlib.contextmanager
def translate_model_errors(directory: Path) -> Iterator[None]:
    """Report a missing or misshapen tensor as a corrupt model in `directory`."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise MissingDependencyError(
            f"the model in {directory} is corrupt ({describe_error(error)}); "
            "delete it and download it again"
        ) from None


@functools.lru_cache(maxsize=2)
def load_network(directory: Path, sha256: str) -> Network:
    """Return the network in `directory`. `sha256` is only a cache key."""
    with translate_model_errors(directory):
        config = _read_config(directory / CONFIG_FILE)
        return Network(config, _read_tensors(directory / WEIGHTS_FILE))
