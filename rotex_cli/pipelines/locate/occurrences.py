"""Verification of one query's shortlist: which images overlap the query, and where."""

from collections.abc import Callable, Sequence

from rotex_cli.registration import initial_estimates, keypoints
from rotex_cli.registration.matching import MatchCriteria, Registration, find_best_registration
from rotex_cli.registration.sampling import ImagePair, ImageSampler
from rotex_cli.retrieval.shortlist import Candidate

type SamplerLoader = Callable[[int], ImageSampler | None]  # by image ID; None skips the image
type Occurrence = tuple[int, Registration]  # an image ID, and the match in file pixels

CRITERIA = MatchCriteria(allow_viewpoint_change=True)
TOP_CANDIDATE_COUNT = 3
# Tile matches that may fail per candidate: in general, and the range for a top candidate.
DEFAULT_ATTEMPTS, MIN_TOP_ATTEMPTS, MAX_TOP_ATTEMPTS = 2, 4, 24
KEYPOINT_CANDIDATE_COUNT = 2
MIN_COVERAGE = 0.5  # of the query; until matches cover this much, it may contain other images
# After that, the search continues for a limited number of consecutive failed candidates, and only
# where the support is a fraction of the best one's, or higher than random matches give.
MAX_MISSES, MIN_RELATIVE_SUPPORT, SIGNIFICANT_SUPPORT = 2, 0.4, 1.5


def _register_candidate(
    pair: ImagePair, candidate: Candidate, max_attempts: int, max_count: int
) -> list[Registration]:
    """Return up to `max_count` distinct matches. Either image may occur repeatedly in the other."""
    whole = find_best_registration(pair, initial_estimates.estimate_from_frames(pair), CRITERIA)
    matches, failure_count = [whole] if whole else [], 0
    for tile_match, support in zip(candidate.tile_matches, candidate.supports, strict=True):
        if matches and support < min(MIN_RELATIVE_SUPPORT * candidate.score, SIGNIFICANT_SUPPORT):
            break
        max_failures = max(DEFAULT_ATTEMPTS, len(matches)) if matches else max_attempts
        if failure_count >= max_failures or len(matches) >= max_count:
            break
        centers = tile_match.query_tile(0j), tile_match.reference_tile(0j)
        if any(pair.contains_correspondence(match.transform, *centers) for match in matches):
            continue
        estimates = initial_estimates.estimate_from_tiles(pair, tile_match)
        if not (new_match := find_best_registration(pair, estimates, CRITERIA)):
            failure_count += 1
            continue
        centers = new_match.overlap_center, new_match.transform(new_match.overlap_center)
        overlapping = [m for m in matches if pair.contains_correspondence(m.transform, *centers)]
        failure_count = failure_count + 1 if overlapping else 0
        if all(new_match.confidence > match.confidence for match in overlapping):
            matches = [*(match for match in matches if match not in overlapping), new_match]
    return matches


def _choose_attempt_count(shortlist: Sequence[Candidate], rank: int) -> int:
    """Return how many tile matches of `shortlist[rank]` to try before the next candidate.

    In a large or repetitive image, many positions outscore every other image.
    """
    if rank >= TOP_CANDIDATE_COUNT:
        return DEFAULT_ATTEMPTS
    next_score = shortlist[rank + 1].score if rank + 1 < len(shortlist) else 0
    better_count = sum(support > next_score for support in shortlist[rank].supports)
    return max(MIN_TOP_ATTEMPTS, min(better_count, MAX_TOP_ATTEMPTS))


def find_occurrences(
    query: ImageSampler, shortlist: Sequence[Candidate], load_sampler: SamplerLoader, count: int
) -> list[Occurrence]:
    """Return the verified matches of `query`: a few more than `count`, for the caller to rank."""
    occurrences: list[Occurrence] = []
    miss_count, coverage, max_count = 0, 0.0, count + MAX_MISSES
    for rank, candidate in enumerate(shortlist):
        is_weak = coverage > MIN_COVERAGE and candidate.score < SIGNIFICANT_SUPPORT
        min_score = MIN_RELATIVE_SUPPORT * shortlist[0].score
        if is_weak and (miss_count >= MAX_MISSES or candidate.score < min_score):
            break
        if not (reference := load_sampler(candidate.image_id)):
            continue
        pair = ImagePair(query, reference, allow_clutter=True)
        max_attempts = DEFAULT_ATTEMPTS if is_weak else _choose_attempt_count(shortlist, rank)
        matches = _register_candidate(pair, candidate, max_attempts, max_count)
        occurrences += ((candidate.image_id, match.to_file_resolution(pair)) for match in matches)
        miss_count = 0 if matches else miss_count + 1
        coverage += sum(match.overlaps[0] for match in matches)
        if len(occurrences) >= max_count or (coverage > MIN_COVERAGE and miss_count > MAX_MISSES):
            break
    for image_id, _, tile_matches, _ in shortlist[:KEYPOINT_CANDIDATE_COUNT]:
        if not occurrences and tile_matches and (reference := load_sampler(image_id)):
            pair = ImagePair(query, reference, allow_clutter=True)
            estimates = keypoints.estimate_from_keypoints(pair, tile_matches[0])
            if match := find_best_registration(pair, estimates, CRITERIA):
                occurrences.append((image_id, match.to_file_resolution(pair)))
    return occurrences
