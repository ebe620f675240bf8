"""`group` and its spectral clustering."""

import os
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from galleries import make_clustered_gallery
from rotex_cli import Index, RotexError
from rotex_cli.pipelines import group
from rotex_cli.retrieval import clustering
from rotex_cli.retrieval.ranking import Ranker
from rotex_cli.synthetic import generate_texture
from samples import STYLES, make_texture, rotate_and_crop, save_image, save_stack
from shell import read_records, run_expecting_error, run_rotex

pytestmark = pytest.mark.usefixtures("without_workers")


@pytest.mark.parametrize(
    ("class_count", "class_size", "noise", "dimensions"),
    [
        *[(2, 200, 0.8, 126), (7, 40, 0.8, 126), (24, 10, 0.8, 126), (3, 4, 0.8, 126)],
        *[(1, 12, 0.3, 8), (1, 300, 0.3, 8), (2, 150, 0.2, 8)],  # modularity alone splits these
    ],
)
def test_the_group_count_is_estimated(class_count, class_size, noise, dimensions):
    labels = np.arange(class_count * class_size) % class_count
    ranker = Ranker([make_clustered_gallery(np.random.default_rng(0), labels, noise, dimensions)])
    groups, distances = group.assign_groups(ranker, np.arange(len(labels)), None)
    assert adjusted_rand_score(labels, groups) == 1
    assert sorted(groups[distances == 0]) == list(range(class_count))


def test_samples_of_one_texture_form_one_group():
    for sample in range(40):
        save_image(f"images/{sample}.png", generate_texture(STYLES["maze"], sample, 128))
    (index := Index()).update("images", "texture")
    assert {member.group for member in index.group()} == {1}
    assert {member.group for member in index.group(3)} == {1, 2, 3}


def test_clusters_merge_only_within_their_methods_material_distance(monkeypatch):
    labels = np.arange(60) % 2
    gallery = make_clustered_gallery(np.random.default_rng(0), labels, 0.1)
    distances = Ranker([gallery]).compute_pairwise_distances(np.arange(2))
    monkeypatch.setattr(clustering, "MERGE_TOLERANCE", 2)
    for factor, expected_count in (0.8, 2), (1.2, 1):
        monkeypatch.setattr(type(gallery.method), "max_material_distance", factor * distances[0, 1])
        assert clustering.cluster_images(Ranker([gallery]), None)[0].max() + 1 == expected_count


def test_images_outside_the_sample_join_their_cluster(monkeypatch):
    monkeypatch.setattr(group, "MAX_CLUSTERED_IMAGES", 150)
    labels = np.arange(1200) // 200
    ranker = Ranker([make_clustered_gallery(np.random.default_rng(0), labels, 0.8)], threads=2)
    assert adjusted_rand_score(labels, group.assign_groups(ranker, np.arange(1200), 6)[0]) == 1


def test_group_clusters_and_reports_a_directory():
    labels = {}
    for count, (name, style) in enumerate(STYLES.items(), 5):
        for number in range(count):
            pixels = rotate_and_crop(make_texture(style, number), number)
            labels[save_image(f"images/{number}<i>{name}.png", pixels)] = name
    blank_path = save_image("images/blank.png", np.zeros((64, 64), np.uint8))
    Index().update("images")
    *rows, blank = read_records("group", "--report", "groups.html")
    assert blank == dict.fromkeys(["group", "distance", "label", "page"]) | {"path": blank_path}
    assert [(row["group"], labels[row["path"]]) for row in rows] == [
        (number, name) for number, name in enumerate(reversed(STYLES), 1) for _ in range(9 - number)
    ]
    assert rows == sorted(rows, key=lambda row: (row["group"], row["distance"]))
    report = Path("groups.html").read_text()
    assert report.count("<img") == 27 and "<i>" not in report
    assert {f"images/{name}" for name in os.listdir("images")} == {*labels, blank_path}
    for k, method in (1, None), (2, "gabor"), (26, None):
        assert {member.group for member in Index().group(k, method)} == {None, *range(1, k + 1)}
    assert "26 textured images" in run_expecting_error("group", "-k", 27)


@pytest.mark.parametrize("pages", [[0], [0, 1], [0, 0, 0, 0, 0, 0]])
def test_tiny_and_duplicate_collections_can_be_grouped_and_expanded(pages):
    (index := Index()).update(save_stack("stack.tif", pages), ["texture", "graph"])
    assert [member.group for member in index.group()] == [1] * len(pages)
    assert len(index.group(len(pages))) == len(pages)
    assert len(index.query(make_texture(), n=9, expand=True)) == len(pages)
    with pytest.raises(RotexError, match="from 1 to 1000"):
        index.group(5000)
    assert run_rotex("group", "--format", "paths").out.count("stack.tif") == len(pages)
