"""The k-nearest-neighbor graph and `query --expand`."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from galleries import make_clustered_gallery, make_clustered_vectors, make_texture_gallery
from pyramids import make_random_pyramid
from rotex_cli import Index
from rotex_cli.features.registry import create_method
from rotex_cli.retrieval import diffusion, knn_graph
from rotex_cli.retrieval.gallery import Gallery
from rotex_cli.retrieval.ranking import Ranker
from rotex_cli.stages import graph
from rotex_cli.stages.base import PreviousFit
from samples import STYLES, make_collection, make_texture, rotate_and_crop, save_image
from shell import read_records, run_expecting_error

pytestmark = pytest.mark.usefixtures("without_workers")


@given(st.integers(0, 2**32 - 1), st.integers(0, 60), st.integers(0, 60))
def test_an_updated_graph_equals_a_rebuilt_graph(seed, old_count, new_count):
    rng, method, stage = np.random.default_rng(seed), create_method("texture"), graph.GraphStage()
    vectors = rng.normal(size=(30, 126))
    images = [make_random_pyramid(rng, vectors) if rng.random() < 0.9 else None for _ in range(60)]
    old_ids, new_ids = (sorted(rng.permutation(60)[:count]) for count in (old_count, new_count))
    old, new = (
        [Gallery.from_descriptors(method, [images[i] for i in ids], {})]
        for ids in (old_ids, new_ids)
    )
    previous_ids = np.array([old_ids.index(i) if i in old_ids else -1 for i in new_ids], int)
    previous, labels = PreviousFit(stage.fit(old, np.zeros(old_count)), previous_ids), previous_ids
    np.testing.assert_equal(stage.refit(new, labels, previous), stage.fit(new, labels))


def test_adding_an_image_searches_only_for_that_image(monkeypatch):
    vectors = make_clustered_vectors(np.random.default_rng(0), np.arange(200) % 5, 1)
    old_model = graph.GraphStage().fit([make_texture_gallery(vectors[:-1])], np.zeros(199))
    searched_ids = []

    def record_search(ranker, image_ids, count):
        searched_ids.extend(image_ids)
        return knn_graph.find_neighbors(ranker, image_ids, count)

    monkeypatch.setattr(graph, "find_neighbors", record_search)
    previous = PreviousFit(old_model, np.append(np.arange(199), -1))
    model = graph.GraphStage().refit([make_texture_gallery(vectors)], np.zeros(200), previous)
    assert searched_ids == [199] and 199 in model["found"]


def test_approximate_search_finds_nearly_all_neighbors(monkeypatch):
    rng, image_ids = np.random.default_rng(0), np.arange(3000)
    ranker = Ranker([make_clustered_gallery(rng, image_ids % 40, 0.6, 20)], threads=2)
    batches = knn_graph.find_exact_neighbors(ranker, image_ids, 5)
    expected = np.concatenate([batch.neighbor_ids for batch in batches])
    for name, value in {"MAX_EXACT_PAIRS": 0, "CELL_SIZE": 50, "CANDIDATE_COUNT": 400}.items():
        monkeypatch.setattr(knn_graph, name, value)
    batches = knn_graph.find_neighbors(ranker, image_ids, 5)
    order, actual, _ = map(np.concatenate, zip(*batches, strict=True))
    assert sorted(order) == list(image_ids)
    assert (actual[:, None] == expected[order, :, None]).any(2).mean() > 0.97


@pytest.mark.parametrize("diffusion_size", [1000, 90])
def test_diffusion_follows_a_manifold_past_nearer_images(diffusion_size, monkeypatch):
    """On two parallel arcs, the far end of one is farther than the near end of the other."""
    monkeypatch.setattr(diffusion, "DIFFUSION_SIZE", diffusion_size)
    angles, arcs = np.tile(np.linspace(0, 1, 50), 2), np.arange(100) // 50
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(126, 3))).Q.T
    points = np.c_[np.cos(angles), np.sin(angles), 0.4 * arcs]
    ranker = Ranker([make_texture_gallery(points @ basis)])
    query_gallery = make_texture_gallery(np.array([[1, 0.01, 0.03]]) @ basis)
    queries = Ranker([query_gallery]).read_queries(np.array([0]))
    (image_ids,), (distances,) = ranker.search_top_k(queries, 100)
    reranked = diffusion.NeighborGraph(ranker).rerank_by_diffusion(image_ids, distances)
    assert arcs[image_ids[:45]].sum() > 10
    assert arcs[image_ids[reranked.argsort()[:45]]].sum() == 0
    assert np.isfinite(reranked).all() and (reranked >= 0).all()


def test_a_large_index_is_expanded_on_a_shortlist_with_similar_results(monkeypatch):
    monkeypatch.setattr(diffusion, "DIFFUSION_SIZE", 100)
    gallery = make_clustered_gallery(np.random.default_rng(0), np.arange(2000) % 40, 0.8, 20)
    ranker = Ranker([gallery])
    top_k = ranker.search_top_k(ranker.read_queries(np.arange(5)), 500)
    rankings = list(zip(*top_k, strict=True))
    expected = diffusion.NeighborGraph(ranker).rerank_batch(rankings)
    monkeypatch.setattr(knn_graph, "MAX_EXACT_PAIRS", 400**2)
    monkeypatch.setattr(diffusion, "LOCAL_GRAPH_SIZE", 400)
    searched_sizes, find_neighbors = set(), knn_graph.find_neighbors

    def record_search(ranker, *arguments):
        searched_sizes.add(len(ranker.galleries[0]))
        return find_neighbors(ranker, *arguments)

    monkeypatch.setattr(knn_graph, "find_neighbors", record_search)
    actual = diffusion.NeighborGraph(ranker).rerank_batch(rankings)
    assert searched_sizes == {400}
    for (_, exact), (_, approximate) in zip(expected, actual, strict=True):
        assert len({*exact.argsort()[:20]} & {*approximate.argsort()[:20]}) >= 18


def test_expand_is_independent_of_labels_and_of_a_stored_graph():
    make_collection("images")
    query = save_image("new.png", rotate_and_crop(make_texture(STYLES["maze"], 9), 70))
    (index := Index()).update("images", ["texture", "color"])
    matches = index.query(query, n=24, expand=True)
    assert [match.label for match in matches[:6]] == ["maze"] * 6
    assert [m.distance for m in matches] != [m.distance for m in index.query(query, n=24)]
    assert read_records("query", query, "--expand") == [
        {key: value for key, value in match._asdict().items() if key not in ("angle", "period")}
        for match in matches[:5]
    ]
    index.update(methods="graph", label_pattern="(png)")
    assert index.info()["stages"] == ["classifier", "graph"]
    assert index.query(query, n=24, expand=True) == [m._replace(label="png") for m in matches]

    os.rename(query, query := "images/maze/new.png")
    os.remove("images/bark/0.png")
    index.update()
    matches = index.query(query, n=24, expand=True)
    assert (matches[0].path, matches[0].distance) == (query, 0)
    others = index.query(query, n=24, expand=True, exclude_self=True)
    assert [match[2:] for match in others] == [match[2:] for match in matches[1:]]
    filtered = index.query(query, expand=True, under="images/ribs")
    assert {os.path.dirname(match.path) for match in filtered} == {"images/ribs"}
    index.update(drop="graph")
    assert index.query(query, n=24, expand=True) == matches
    assert "--same-scale" in run_expecting_error("query", query, "--expand", "--same-scale")


def test_evaluate_matches_query_with_and_without_expand():
    for number in range(40):
        pixels = make_texture(number % 10, number // 10)[:64, :64]
        save_image(f"images/{number % 4}/{number}.png", pixels)
    (index := Index()).update("images", "texture")
    precisions = []
    for expand in False, True:
        matches = index.query("images", n=9, expand=expand, exclude_self=True)
        precisions.append(100 * np.mean([m.label == m.query.split("/")[1] for m in matches]))
        (score,) = index.evaluate(n=9, expand=expand).scores
        assert score.precision == pytest.approx(precisions[-1], abs=0.01)
    assert precisions[0] != precisions[1]
