"""The stages' models across an update: which are kept, and which are fitted again."""

from collections.abc import Sequence

import numpy as np

from rotex_cli.features.base import Method, Model
from rotex_cli.indexing.transaction import MergedIndex
from rotex_cli.parallel import blas
from rotex_cli.retrieval.gallery import Gallery
from rotex_cli.stages.base import ImageFiles, PreviousFit, Stage
from rotex_cli.stages.registry import fit_stages, get_stage_signature
from rotex_cli.storage.reader import IndexReader
from rotex_cli.storage.schema import Manifest

# In an index of this many images, a stage that tolerates drift keeps its model until this
# fraction of the images has changed. Refitting would dominate a small update.
MIN_IMAGES_FOR_DRIFT = 10_000
MAX_DRIFT_FRACTION = 0.01
DRIFT = "drift"  # key of a stage's manifest record: images changed since its model was fitted


class StageModels:
    """Provides the models of `stages` at each checkpoint, and records them in `manifest`.

    `methods` are all methods of the index. Stages that read an `outdated` one are never fitted.
    """

    def __init__(
        self,
        manifest: Manifest,
        stages: Sequence[Stage],
        methods: Sequence[Method],
        outdated: Sequence[str] = (),
    ) -> None:
        self._manifest, self._stages, self._methods = manifest, stages, methods
        self._outdated = set(outdated)
        self._previous_fits: dict[str, PreviousFit] = {}  # IDs as of the last checkpoint

    def update_models(
        self, reader: IndexReader | None, merged: MergedIndex, is_final: bool, files: ImageFiles
    ) -> dict[str, Model]:
        """Return each stage's model for `merged`, which replaces the index of `reader`.

        Only a final checkpoint fits models. In others, a stage whose model is no longer valid
        has none, and a reader fits it on demand.
        """
        records, models = self._manifest.stages, dict[str, Model]()
        for stage in self._stages:
            if reader and records[stage.name]:
                model: Model = dict(reader.open_model(stage.name))
                self._previous_fits[stage.name] = PreviousFit(model, np.arange(reader.image_count))
            if stage.name not in self._previous_fits:
                continue
            model, previous_ids = self._previous_fits[stage.name]
            previous_ids = np.append(previous_ids, [-1])[merged.previous_ids]
            for name in stage.select_inputs(self._manifest.methods):
                previous_ids[merged.extracted_ids[name]] = -1
            self._previous_fits[stage.name] = PreviousFit(model, previous_ids)
            if reader and records[stage.name] and self._try_keep_model(stage, reader, merged):
                models[stage.name] = model
        invalid_stages = [stage for stage in self._stages if stage.name not in models]
        galleries = {m.name: Gallery(m, merged.features[m.name]) for m in self._methods}
        stages_to_fit = [
            stage
            for stage in invalid_stages
            if is_final and self._outdated.isdisjoint(stage.select_inputs(galleries))
        ]
        with blas.limit_to_one_thread():
            fitted = fit_stages(
                stages_to_fit, galleries, merged.table.labels, self._previous_fits, files
            )
        for stage in invalid_stages:
            models[stage.name] = fitted.get(stage.name, {})
            records[stage.name] = (
                get_stage_signature(stage, galleries) if stage.name in fitted else {}
            )
        return models

    def _try_keep_model(self, stage: Stage, reader: IndexReader, merged: MergedIndex) -> bool:
        """Return whether the stored model is valid for `merged`. If so, record its drift."""
        if reader.manifest.labels != self._manifest.labels:
            return False
        record, previous_ids = self._manifest.stages[stage.name], merged.previous_ids
        is_stored = previous_ids >= 0
        is_relabeled = reader.labels[previous_ids[is_stored]] != merged.table.labels[is_stored]
        removed_count = reader.image_count - np.count_nonzero(is_stored)
        extracted_count = max(len(merged.extracted_ids[name]) for name in record["inputs"])
        changed_count = int(extracted_count + removed_count + np.count_nonzero(is_relabeled))
        if not changed_count and np.array_equal(previous_ids, np.arange(reader.image_count)):
            return True
        drift = record.get(DRIFT, 0) + changed_count
        if not stage.tolerates_drift or reader.image_count < MIN_IMAGES_FOR_DRIFT:
            return False
        record[DRIFT] = drift
        return drift <= MAX_DRIFT_FRACTION * reader.image_count
