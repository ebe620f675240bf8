"""Retrain the shipped weights: `python -m training`, in a checkout with the `train` extra."""

import argparse
import functools
import multiprocessing
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rotex_cli.features.backbone import weights
from rotex_cli.features.tiles.method import VOCABULARY_NAME
from training import region_examples, texture_examples, tile_examples, vocabulary
from training.contrastive import train_contrastive
from training.networks import RegionNetwork, TextureNetwork, TileNetwork

type ExampleGenerator = Callable[..., tuple[NDArray[np.float32], ...]]


class Recipe(NamedTuple):
    generate_examples: ExampleGenerator
    network_class: type[TextureNetwork | TileNetwork | RegionNetwork]
    scene_count: int
    epoch_count: int
    temperature: float


RECIPES = {
    "texture": Recipe(texture_examples.generate_examples, TextureNetwork, 80_000, 12, 0.09),
    "tiles": Recipe(tile_examples.generate_examples, TileNetwork, 20_000, 20, 0.07),
    "regions": Recipe(region_examples.generate_examples, RegionNetwork, 12_000, 12, 0.1),
}
# In dependency order: `regions` starts from `texture`, and the vocabulary clusters `tiles` vectors.
WEIGHT_NAMES = (*RECIPES, VOCABULARY_NAME)


def generate_dataset(
    generate_examples: ExampleGenerator, scene_count: int, seed: int, jobs: int
) -> list[torch.Tensor]:
    """Concatenate the examples of `scene_count` scenes. Large inputs are stored as bfloat16."""
    first_scene = generate_examples(0, seed)
    count = len(first_scene[0])  # examples per scene
    dataset = [
        torch.empty(
            (scene_count * count, *array.shape[1:]),
            dtype=torch.bfloat16 if array.ndim > 3 else torch.float32,
        )
        for array in first_scene
    ]
    os.environ.update(OPENBLAS_NUM_THREADS="1", OPENCV_FOR_THREADS_NUM="1")
    with multiprocessing.get_context("spawn").Pool(jobs) as pool:
        scenes = pool.imap(functools.partial(generate_examples, seed=seed), range(scene_count), 16)
        for index, arrays in enumerate(scenes):
            for tensor, array in zip(dataset, arrays, strict=True):
                tensor[index * count : (index + 1) * count] = torch.from_numpy(array)
    return dataset


def train_network(recipe: Recipe, arguments: argparse.Namespace) -> dict[str, NDArray]:
    scene_count = arguments.scenes or recipe.scene_count
    dataset = generate_dataset(
        recipe.generate_examples, scene_count, arguments.seed, arguments.jobs
    )
    torch.manual_seed(arguments.seed)
    network = recipe.network_class(*dataset)
    train_contrastive(network, dataset, recipe.epoch_count, recipe.temperature, arguments.bfloat16)
    tensors = network.export_weights()
    return {key: tensor.detach().contiguous().numpy() for key, tensor in tensors.items()}


def use_weights_directory(directory: Path) -> None:
    """Load weights from `directory`, so that each step builds on the steps before it.

    Files that it lacks are copied from the shipped weights.
    """
    directory.mkdir(parents=True, exist_ok=True)
    for name in WEIGHT_NAMES:
        if not (directory / f"{name}.npz").exists():
            shutil.copy(weights.WEIGHTS_DIRECTORY / f"{name}.npz", directory)
    weights.WEIGHTS_DIRECTORY = directory


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--map", choices=WEIGHT_NAMES, help="train only these weights")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scenes", type=int, help="the number of scenes, for a trial run")
    parser.add_argument("--jobs", type=int, default=os.process_cpu_count())
    parser.add_argument("--bfloat16", action="store_true", help="faster if the CPU supports it")
    parser.add_argument("--out", type=Path, default=weights.WEIGHTS_DIRECTORY)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(arguments.jobs)
    use_weights_directory(arguments.out)
    names = [arguments.map] if arguments.map else list(WEIGHT_NAMES)
    if names == ["tiles"]:  # the old vocabulary does not fit the new vectors
        names.append(VOCABULARY_NAME)
    for name in names:
        if name == VOCABULARY_NAME:
            arrays = vocabulary.train_vocabulary(arguments.seed, arguments.scenes)
        else:
            arrays = train_network(RECIPES[name], arguments)
        np.savez(arguments.out / f"{name}.npz", **arrays)
        weights.load_weights.cache_clear()


if __name__ == "__main__":
    main()
