"""From matching pairs to groups, each with the best original first.

Being a copy is not transitive: two images may share only a logo. A group is therefore a star, not a
connected component: every member is compared directly with the first. The pairs only determine
which images to compare, and give their initial alignment.
"""

import functools
import math
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rotex_cli.extraction.tasks import WorkItem
from rotex_cli.pipelines.dupes.collection import IndexedImage
from rotex_cli.pipelines.dupes.verdicts import IDENTICAL, PairComparer, Verdict
from rotex_cli.registration.initial_estimates import InitialEstimate
from rotex_cli.registration.matching import (
    IDENTITY,
    MIN_OVERLAP,
    MatchCriteria,
    Registration,
    register_pair,
)
from rotex_cli.registration.sampling import ImagePair

type MatchGraph = Mapping[int, Mapping[int, Registration]]  # [query key][reference key]
MAX_UPRIGHT_DEGREES = 1


@dataclass(frozen=True, kw_only=True)
class Component(WorkItem):
    """A connected component of the match graph."""

    images: Mapping[int, IndexedImage]
    graph: MatchGraph


class Member(NamedTuple):
    key: int
    registration: Registration = IDENTITY  # onto the group's first
    verdict: Verdict = IDENTICAL


def find_components(images: Mapping[int, IndexedImage], graph: MatchGraph) -> list[Component]:
    """Split `graph` into connected components, keeping the pages of one file together."""
    from scipy.cluster.hierarchy import DisjointSet

    sets, keys_by_digest = DisjointSet(graph), dict[bytes, int]()
    for key, neighbors in graph.items():
        for other in *neighbors, keys_by_digest.setdefault(images[key].digest, key):
            sets.merge(key, other)
    return [
        Component(
            *(min(keys), "", None, sum(images[key].weight for key in keys)),
            images={key: images[key] for key in keys},
            graph={key: graph[key] for key in keys},
        )
        for keys in sets.subsets()
    ]


def _get_orientation(registration: Registration) -> tuple[int, bool]:
    angle, _, mirrored, _ = registration.pose
    return round(angle / (2 * MAX_UPRIGHT_DEGREES)) % (180 // MAX_UPRIGHT_DEGREES), mirrored


class _GroupBuilder:
    def __init__(
        self, component: Component, criteria: MatchCriteria, include_similar: bool
    ) -> None:
        self._images, self._graph = component.images, component.graph
        self._criteria, self._include_similar = criteria, include_similar
        self._load_sampler = functools.lru_cache(2)(IndexedImage.load_sampler)
        self._comparer = PairComparer(self._load_sampler, include_similar)
        self._grouped_keys = set[int]()

    def build_groups(self) -> Iterator[list[Member]]:
        """Yield the groups of two or more images, each with its first at index 0."""
        images = self._images.values()
        for image in sorted(images, key=lambda i: (-i.weight, -math.prod(i.size), i.key)):
            while image.key not in self._grouped_keys and not image.is_foreign:
                members = self._find_best_star(image.key)
                if len(members) == 1:
                    break
                # An image of the other index can be in several groups, one for each crop of it.
                self._grouped_keys.update(
                    m.key for m in members if not self._images[m.key].is_foreign
                )
                yield members

    def _find_best_star(self, first_key: int) -> list[Member]:
        """Move from `first_key` to the best of its matches, until no match is a better original."""
        visited_keys = set[int]()
        while True:
            visited_keys.add(first_key)
            first, *others = members = self._compare_neighbors(first_key)
            rivals = [
                member
                for member in others
                if (self._include_similar or member.verdict.contains_reference)
                and not (member.key in visited_keys or self._images[member.key].is_foreign)
            ]
            orientation_counts = Counter(_get_orientation(m.registration) for m in members)
            best = max(
                [first, *rivals],
                key=lambda m: self._compute_keep_priority(m, first, orientation_counts),
            )
            if best is first:
                return [first, *filter(self._is_listed, others)]
            first_key = best.key

    def _is_listed(self, member: Member) -> bool:
        is_near_duplicate = (
            self._images[member.key].is_foreign or member.registration.overlaps[0] >= MIN_OVERLAP
        )
        return member.verdict.is_copy or (self._include_similar and is_near_duplicate)

    def _compute_keep_priority(
        self, member: Member, first: Member, orientation_counts: Counter[tuple[int, bool]]
    ) -> tuple[float, ...]:
        """Rank `member` as an original, relative to the current `first`.

        Pixels cannot show which of two exact rotations is upright, so the more common orientation
        wins, and then the older file.
        """
        image, current = self._images[member.key], self._images[first.key]
        return (
            *member.verdict.quality_order,
            not image.is_symlink,
            current.has_name_derived_from(image) - image.has_name_derived_from(current),
            -math.prod(image.size),
            orientation_counts[_get_orientation(member.registration)],
            -image.mtime_ns,
            -image.key,
        )

    def _compare_neighbors(self, first_key: int) -> list[Member]:
        """Compare ungrouped images with the first, breadth first, and return them after it.

        Without `include_similar`, the search continues only from copies. Its cost is then linear
        even for a long series of near-duplicates.
        """
        first, seen_keys = self._images[first_key], {first_key}
        members = [Member(first_key)]
        queue = deque(members)
        while queue:
            parent = queue.popleft()
            for key in sorted(self._graph[parent.key].keys() - seen_keys - self._grouped_keys):
                seen_keys.add(key)
                if registration := self._register_with_first(self._images[key], first, parent):
                    verdict = self._comparer.compare_images(self._images[key], first, registration)
                    members.append(Member(key, registration, verdict))
                    if self._include_similar or verdict.is_copy:
                        queue.append(members[-1])
        return members

    def _register_with_first(
        self, image: IndexedImage, first: IndexedImage, parent: Member
    ) -> Registration | None:
        """Return the known match, or verify the one that follows from the match with `parent`."""
        if image.digest == first.digest:  # the pages of one file are not copies of each other
            return IDENTITY if image.is_identical_to(first) else None
        if registration := self._graph[image.key].get(first.key):
            return registration
        query, reference = self._load_sampler(image), self._load_sampler(first)
        if not (query and reference):
            return None
        pair, to_parent = ImagePair(query, reference), self._graph[image.key][parent.key].transform
        estimate = pair.to_working_resolution(to_parent.compose_with(parent.registration.transform))
        registration = register_pair(pair, InitialEstimate(estimate), self._criteria)
        return registration and registration.to_file_resolution(pair)


def build_groups(
    criteria: MatchCriteria, include_similar: bool, components: Sequence[Component]
) -> list[list[list[Member]]]:
    """Return the groups of each component. Near-duplicates are members if `include_similar`."""
    builders = (_GroupBuilder(component, criteria, include_similar) for component in components)
    return [list(builder.build_groups()) for builder in builders]
