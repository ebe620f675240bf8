"""Wavelet subbands and one hidden Markov model per class (Fountain, Tan and Baker, section 2.3)."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pywt
from numpy.typing import NDArray

from rotex_cli.features import lbg
from rotex_cli.features.base import Descriptors, FittedMethod, Model
from rotex_cli.features.classical.paper_tiles import TiledMethod
from rotex_cli.features.settings import declare_setting
from rotex_cli.imaging.image import MaskedImage

type Floats = NDArray[np.floating]
type Integers = NDArray[np.integer]

SUBBAND_COUNT = 16
PARAMETER_KEYS = "start", "transitions", "means", "variances"


def decompose_subbands(tiles: Floats, wavelet: str) -> Floats:
    """Return the (16, samples) two-level wavelet packet of (N, H, W) `tiles`, LLLL to HHHH."""
    subbands = [tiles]
    for _ in range(2):
        splits = [pywt.dwtn(band, wavelet, "periodization", axes=(1, 2)) for band in subbands]
        subbands = [split[key] for split in splits for key in ("aa", "ad", "da", "dd")]
    return np.reshape(subbands, (SUBBAND_COUNT, -1))


def decode_viterbi(sequences: Floats, parameters: Sequence[Floats]) -> tuple[Integers, Floats]:
    """Return the (N, T) best paths of (N, T, D) `sequences`, and their (N,) log likelihoods."""
    from hmmlearn.hmm import GaussianHMM

    start, transitions, means, variances = parameters
    model = GaussianHMM(len(start), "diag")
    model.startprob_, model.transmat_ = start, transitions
    model.means_, model.covars_ = means, variances
    count, length, dimensions = sequences.shape
    _, states = model.decode(sequences.reshape(-1, dimensions), [length] * count)
    paths = states.reshape(count, length)
    # hmmlearn returns only the total over all sequences, so evaluate equation 7 on each path.
    emission_costs = (sequences - means[paths]) ** 2 / variances[paths]
    emission_costs += np.log(2 * np.pi * variances[paths])
    transition_scores = np.log(transitions)[paths[:, :-1], paths[:, 1:]].sum(1)
    return paths, np.log(start)[paths[:, 0]] + transition_scores - emission_costs.sum((1, 2)) / 2


@dataclass(frozen=True)
class _Hmm(TiledMethod, FittedMethod):
    metrics = ()
    metric_restriction = "it has one model per class, and one image is too little to train a model"
    classifier = "class model"
    rotation_invariant = False  # invariance is learned, from examples at many angles
    max_training_images = 5000

    states: int = declare_setting(9, 1, 64)
    wavelet: str = declare_setting(
        "db4", "haar", "db2", "db3", "db4", "db6", "db8", "sym4", "coif2"
    )
    rounds: int = declare_setting(10, 1, 100)
    variance_floor: float = declare_setting(0.003, 1e-6, 1)  # of each feature's total variance
    count_floor: float = declare_setting(0.05, 1e-6, 10)

    def find_missing_dependency(self) -> str | None:
        if importlib.util.find_spec("hmmlearn"):
            return None
        return "hmmlearn (install rotex's `hmm` extra, which needs a C++ compiler)"

    def compute_observations(self, subbands: Floats) -> Floats:
        """Return the (16, 2) features of (16, samples) `subbands`."""
        raise NotImplementedError

    def extract(self, image: MaskedImage) -> Descriptors:
        """Return the (16, 2) observation sequence."""
        tiles = self.extract_tiles(image, min_side=8).astype(float)
        subbands = decompose_subbands(tiles - tiles.mean((1, 2), keepdims=True), self.wavelet)
        return self.compute_observations(subbands).astype(np.float32)

    def pool_descriptors(self, descriptors: Descriptors, counts: Integers) -> NDArray[np.float32]:
        return descriptors.reshape(len(counts), -1)

    def _estimate_parameters(self, sequences: Floats, paths: Integers) -> list[Floats]:
        """Return the maximum-likelihood parameters for the given state `paths`."""
        points, states = sequences.reshape(paths.size, -1), paths.ravel()
        counts = np.bincount(states, minlength=self.states)[:, None]
        means = lbg.sum_by_cluster(points, states, self.states) / np.maximum(counts, 1)
        scatter = lbg.sum_by_cluster((points - means[states]) ** 2, states, self.states)
        variances = np.where(counts > 0, scatter / np.maximum(counts, 1), 1) + self.variance_floor
        start = np.bincount(paths[:, 0], minlength=self.states) + self.count_floor
        transitions = np.full((self.states, self.states), self.count_floor)
        np.add.at(transitions, (paths[:, :-1], paths[:, 1:]), 1)
        transitions /= transitions.sum(1, keepdims=True)
        return [start / start.sum(), transitions, means, variances]

    def train_segmental_k_means(self, sequences: Floats) -> list[Floats]:
        """Cluster the observations into states, then alternate estimation and Viterbi decoding."""
        points = sequences.reshape(-1, sequences.shape[2])
        codebook = lbg.train_codebook(points, self.states)
        paths: Integers = lbg.assign_codewords(points, codebook).reshape(-1, SUBBAND_COUNT)
        for _ in range(self.rounds):
            parameters = self._estimate_parameters(sequences, paths)
            previous_paths, paths = paths, decode_viterbi(sequences, parameters)[0]
            if np.array_equal(previous_paths, paths):
                break
        return parameters

    def fit(self, sample: Sequence[Descriptors], labels: Sequence[int]) -> Model:
        sequences, label_ids = np.array(sample, float), np.array(labels)
        mean, deviation = sequences.mean((0, 1)), sequences.std((0, 1)) + 1e-9
        sequences = (sequences - mean) / deviation
        classes = np.unique(label_ids)
        models = [self.train_segmental_k_means(sequences[label_ids == label]) for label in classes]
        stacked = zip(PARAMETER_KEYS, map(np.array, zip(*models, strict=True)), strict=True)
        return {"classes": classes, "centre": mean, "deviation": deviation, **dict(stacked)}

    def compute_class_distances(
        self, queries: Sequence[Descriptors], model: Model
    ) -> tuple[Integers, Floats]:
        """The distance to a class is the negative log likelihood per subband."""
        sequences = (np.array(queries, float) - model["centre"]) / model["deviation"]
        class_models = zip(*(model[key] for key in PARAMETER_KEYS), strict=True)
        scores = [decode_viterbi(sequences, parameters)[1] for parameters in class_models]
        return model["classes"], -np.transpose(scores) / SUBBAND_COUNT


@dataclass(frozen=True)
class Hmm1(_Hmm):
    """Feature set 1: skewness and log kurtosis; the logarithm shortens the long tail."""

    name = "hmm1"

    def compute_observations(self, subbands: Floats) -> Floats:
        centered = subbands - subbands.mean(1, keepdims=True)
        squares = centered * centered
        variance = squares.mean(1) + 1e-9
        skewness = np.vecdot(squares, centered) / centered.shape[1] / variance**1.5
        kurtosis = np.vecdot(squares, squares) / centered.shape[1] / variance**2
        return np.column_stack([skewness, np.log1p(kurtosis)])


@dataclass(frozen=True)
class Hmm2(_Hmm):
    """Feature set 2: normalized entropy, and the logarithm of each subband's energy fraction."""

    name = "hmm2"

    def compute_observations(self, subbands: Floats) -> Floats:
        squares = subbands * subbands + 1e-9
        energies = squares.sum(1)
        probabilities = squares / energies[:, None]
        entropies = -np.vecdot(probabilities, np.log(probabilities)) / np.log(subbands.shape[1])
        return np.column_stack([entropies, np.log(energies / energies.sum())])
