"""The `classify` pipeline, and its `--audit` of the index's own labels."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rotex_cli.classification.audit import find_mislabeled_images
from rotex_cli.classification.classifiers import Prediction, create_classifier, uses_kernel_ridge
from rotex_cli.database.snapshot import Snapshot
from rotex_cli.errors import InvalidArgumentError
from rotex_cli.imaging.loader import ImageSource
from rotex_cli.imaging.region import Region
from rotex_cli.log import logger
from rotex_cli.parallel.executors import ProgressCallback, count_available_cores
from rotex_cli.pipelines.links import check_link_directory, write_link_directories
from rotex_cli.pipelines.options import CommandOptions, declare_region
from rotex_cli.pipelines.query_descriptors import extract_query_descriptors
from rotex_cli.pipelines.results import QueryResult, Verdict, round_distance
from rotex_cli.storage.schema import NO_LABEL
from rotex_cli.validation import declare_number, declare_path, declare_string


@dataclass(frozen=True, kw_only=True)
class ClassifyOptions(CommandOptions):
    """`Index.classify` documents the fields."""

    method: str | None = declare_string()
    # The HMMs' distances are negative log likelihoods, which can be negative.
    max_distance: float | None = declare_number(None, minimum=-math.inf)
    min_confidence: float | None = declare_number(None, maximum=1)
    region: Region | None = declare_region()
    link_into: str | None = declare_path()


@dataclass(frozen=True, kw_only=True)
class AuditOptions(ClassifyOptions):
    def check_combinations(self) -> None:
        if self.region is not None:
            raise InvalidArgumentError("--audit uses whole indexed images; remove --region")


def _make_verdict(
    snapshot: Snapshot,
    options: ClassifyOptions,
    query: str,
    prediction: Prediction,
    self_ids: Sequence[int],
) -> Verdict:
    """Build an output row. A prediction that the thresholds reject loses only its label."""
    names = snapshot.manifest.labels
    distance = prediction.distance and round_distance(prediction.distance)
    confidence = prediction.confidence and round(prediction.confidence, 4)
    is_too_far = options.max_distance is not None and (distance or 0) > options.max_distance
    is_uncertain = (confidence or 0) < (options.min_confidence or 0)
    is_accepted = prediction.label != NO_LABEL and not is_too_far and not is_uncertain
    return Verdict(
        query,
        names[prediction.label] if is_accepted else None,
        distance,
        options.method or snapshot.get_default_method_name(),
        confidence,
        runner_up=None if prediction.runner_up == NO_LABEL else names[prediction.runner_up],
        filed_as=next(filter(None, map(snapshot.get_label, self_ids)), None),
    )


def _predict_labels(
    snapshot: Snapshot, images: Iterable[ImageSource], options: ClassifyOptions
) -> Iterator[QueryResult[Verdict]]:
    galleries = snapshot.get_galleries(options.method, options.filter)
    if options.min_confidence is not None and not uses_kernel_ridge(galleries):
        raise InvalidArgumentError(
            f"--method {options.method} gives no confidence for --min-confidence; "
            "use --max-distance, or the default method"
        )
    model = snapshot.get_model("classifier", galleries) if uses_kernel_ridge(galleries) else {}
    threads, resolution = options.jobs or count_available_cores(), snapshot.manifest.resolution
    classifier = create_classifier(galleries, snapshot.reader.labels, model, threads)
    for batch in extract_query_descriptors(
        images, classifier.galleries, resolution, options.region, options.jobs, snapshot
    ):
        self_ids = [
            [] if result.error else snapshot.find_image_ids(result.source, result.page)
            for result, _ in batch
        ]
        queries = {row: page.descriptors for row, (_, page) in enumerate(batch) if page}
        predictions = {}
        if queries:
            outputs = classifier.classify([*queries.values()], [self_ids[row] for row in queries])
            predictions = dict(zip(queries, outputs, strict=True))
        for row, (result, _) in enumerate(batch):
            prediction = predictions.get(row, Prediction())
            verdict = _make_verdict(snapshot, options, result.query, prediction, self_ids[row])
            result.results = [verdict]
            yield result


def classify_images(
    snapshot: Snapshot, images: Iterable[ImageSource], options: ClassifyOptions
) -> Iterator[QueryResult[Verdict]]:
    """Yield a result with exactly one row per query, including one that failed or is textureless.

    The links of `options.link_into` are created after the last result.
    """
    if options.link_into is None:
        yield from _predict_labels(snapshot, images, options)
        return
    check_link_directory(options.link_into, snapshot)
    paths_by_label: dict[str | None, list[str]] = defaultdict(list)
    for result in _predict_labels(snapshot, images, options):
        if not result.error:
            if isinstance(result.source, str):
                paths_by_label[result.results[0].label].append(result.source)
            else:
                logger.warning("%s is not a file, so --link-into omits it", result.query)
        yield result
    write_link_directories(options.link_into, paths_by_label)


def audit_labels(
    snapshot: Snapshot, options: AuditOptions, progress: ProgressCallback | None
) -> list[Verdict]:
    """Return the images in `options.filter` that are probably mislabeled, most probable first.

    A row's confidence is the probability that its `filed_as` label is wrong.
    """
    galleries = snapshot.get_galleries(options.method)
    if not uses_kernel_ridge(galleries):
        raise InvalidArgumentError(
            f"--method {options.method} gives no confidence for --audit; use the default method"
        )
    suspects = find_mislabeled_images(
        galleries,
        snapshot.reader.labels,
        snapshot.get_model("classifier", galleries),
        snapshot.select_images(options.filter),
        options.jobs or count_available_cores(),
        progress,
    )
    verdicts = []
    for image_id in sorted(suspects, key=lambda i: (-suspects[i].mislabel_probability, i)):
        path, page = snapshot.get_display_path(image_id)
        prediction = suspects[image_id]._replace(confidence=suspects[image_id].mislabel_probability)
        query = f"{path}#{page}" if page else path
        verdicts.append(_make_verdict(snapshot, options, query, prediction, [image_id]))
    return [verdict for verdict in verdicts if verdict.label is not None]
