"""The `evaluate` pipeline: every method under every perturbation. The index is only read."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rotex_cli.database import configuration
from rotex_cli.database.snapshot import Snapshot
from rotex_cli.errors import InsufficientDataError
from rotex_cli.evaluation.accumulator import TrialAccumulator
from rotex_cli.evaluation.descriptors import DescriptorProvider
from rotex_cli.evaluation.evaluator import Evaluator, RawDescriptors
from rotex_cli.evaluation.perturbations import (
    STRENGTH_RANGES,
    Perturbation,
    Strength,
    declare_strengths,
)
from rotex_cli.evaluation.results import Evaluation
from rotex_cli.evaluation.splits import DEFAULT_QUERY_COUNT, Split
from rotex_cli.features import registry
from rotex_cli.features.base import Descriptors, QuantizedMethod
from rotex_cli.log import logger
from rotex_cli.parallel.executors import ProgressCallback
from rotex_cli.parallel.selection import AdaptiveExecutor
from rotex_cli.pipelines.options import CommandOptions
from rotex_cli.retrieval.gallery import Gallery
from rotex_cli.validation import declare_flag, declare_integer, declare_mapping, declare_strings

QUERY_BATCH_SIZE = 1000


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(CommandOptions):
    """`Index.evaluate` documents the fields."""

    methods: Sequence[str] = declare_strings()
    n: int = declare_integer(5, minimum=1)
    noise: Sequence[Strength] = declare_strengths()
    rotate: Sequence[Strength] = declare_strengths()
    scale: Sequence[Strength] = declare_strengths()
    crop: Sequence[Strength] = declare_strengths()
    shift: Sequence[Strength] = declare_strengths()
    settings: Mapping[str, Any] = declare_mapping()
    queries: int | None = declare_integer(None, minimum=1)
    seed: int = declare_integer(0)
    expand: bool = declare_flag()

    @property
    def perturbations(self) -> list[Perturbation]:
        """The identity, followed by one perturbation per requested strength."""
        return [Perturbation()] + [
            Perturbation(kind, strength.value, strength.percent, self.seed)
            for kind in STRENGTH_RANGES
            for strength in getattr(self, kind)
        ]


def evaluate_methods(
    snapshot: Snapshot, options: EvaluateOptions, progress: ProgressCallback | None = None
) -> Evaluation:
    """Return a trial for each pair of a method and a perturbation."""
    manifest, names = snapshot.manifest, _select_method_names(snapshot, options)
    methods = configuration.create_methods(names, manifest, options.settings)
    resolution = configuration.parse_resolution(options.settings, manifest.resolution)
    is_selected = snapshot.select_images(options.filter)
    split, image_count = _make_split(snapshot, options, is_selected), int(is_selected.sum())
    accumulators = {
        key: TrialAccumulator(snapshot, *key)
        for key in itertools.product(names, options.perturbations)
    }
    with AdaptiveExecutor(options.jobs) as executor:
        provider = DescriptorProvider(snapshot, resolution, executor, progress)
        galleries, training_galleries = provider.load_galleries(methods, is_selected), {}
        if split.is_test[split.query_ids].any():
            training_galleries = provider.build_training_galleries(galleries, split.is_training)
        evaluators = [
            Evaluator(name, split, galleries, training_galleries, options.expand) for name in names
        ]
        batches = itertools.batched(split.query_ids.tolist(), QUERY_BATCH_SIZE, strict=False)
        for perturbation, batch in itertools.product(options.perturbations, batches):
            raw = _extract_queries(provider, galleries, split, batch, perturbation)
            perturbed = None if perturbation.kind == "clean" else raw
            for evaluator in evaluators:
                accumulator = accumulators[evaluator.name, perturbation]
                accumulator.retrievals += evaluator.evaluate_retrieval(
                    batch, perturbed, options.n, image_count
                )
                accumulator.confusion += evaluator.evaluate_classification(batch, raw)
    trials = [accumulator.build_trial(image_count) for accumulator in accumulators.values()]
    query_count = len(split.query_ids)
    return Evaluation(
        image_count, query_count, manifest.labels, options.n, options.seed, resolution, trials
    )


def _select_method_names(snapshot: Snapshot, options: EvaluateOptions) -> list[str]:
    """Return the requested names, or else the usable stored methods and their default fusion."""
    manifest = snapshot.manifest
    has_labels = bool(manifest.labels)
    names = configuration.resolve_method_names(
        options.methods, manifest, has_labels, options.settings
    )
    for name in names:
        for part in registry.parse_method_names(name) if "+" in name else ():
            snapshot.get_method(part).resolve_metric(None)  # raises if the method cannot rank
    if names:
        return names
    names = [
        name
        for name in registry.REGISTRY
        if name in manifest.methods
        and not configuration.find_unmet_requirement(snapshot.get_method(name), has_labels)
    ]
    default = registry.get_default_method(names)
    return [*names, default] if "+" in default and registry.DEFAULT_METHOD in names else names


def _make_split(
    snapshot: Snapshot, options: EvaluateOptions, is_selected: NDArray[np.bool_]
) -> Split:
    is_usable = is_selected & (snapshot.get_metadata_column("flat") == 0)
    if not is_usable.any():
        raise InsufficientDataError(
            "the index has no textured images to evaluate; add some with `rotex index`"
        )
    max_queries = options.queries or DEFAULT_QUERY_COUNT
    if max_queries < is_usable.sum():
        logger.info(
            "querying with a sample of %d of the %d images (seed %d); --queries sets how many",
            *(max_queries, is_usable.sum(), options.seed),
        )
    return Split(snapshot.reader.labels, is_usable, max_queries, options.seed)


def _extract_queries(
    provider: DescriptorProvider,
    galleries: Mapping[str, Gallery],
    split: Split,
    batch: Sequence[int],
    perturbation: Perturbation,
) -> RawDescriptors:
    """Return the unencoded descriptors of the perturbed images in `batch`.

    Clean ones are needed only for the test half, and are read from the unquantized `galleries`.
    """
    raw: dict[int, dict[str, Descriptors]] = {image_id: {} for image_id in batch}
    methods, image_ids = [gallery.method for gallery in galleries.values()], np.array(batch)
    if perturbation.kind == "clean":
        methods = [method for method in methods if isinstance(method, QuantizedMethod)]
        image_ids = image_ids[split.is_test[image_ids]]
        for name, gallery in galleries.items():
            if gallery.method not in methods:
                for image_id in image_ids[gallery.counts[image_ids] > 0]:
                    raw[image_id][name] = gallery.get_descriptors(image_id)
    activity = str(perturbation)
    for image_id, page in provider.extract_features(
        activity, methods, image_ids, None, perturbation
    ):
        raw[image_id] |= page.descriptors
    return raw
