"""The manual agrees with the code, and its examples run."""

import dataclasses
import inspect
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import click
import h5py
import numpy as np
import pytest

from rotex_cli import Index
from rotex_cli.cli.main import rotex as group
from rotex_cli.database.paths import IndexPaths
from rotex_cli.database.snapshot import Snapshot
from rotex_cli.features import registry
from rotex_cli.stages import registry as stages
from rotex_cli.storage.schema import METADATA_DTYPE, Manifest
from samples import make_collection, make_texture, save_image
from shell import COMMAND, ROOT, SCRIPTS, run_rotex

PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
}
# test_guides.py runs the guides. The results need their data sets, and dino its download.
MANUAL = [name for name in PAGES if name.count("/") < 2 and name != "docs/dino.md"]
# Status 1 only says that nothing matched.
PROLOGUE = 'set -e; rotex() { command rotex "$@" || [ $? = 1 ]; }\n'


def get_code_blocks(name, language):
    return re.findall(f"```(?:{language})\n(.*?)```", PAGES[name], re.DOTALL)


def get_code_words(text):
    """The names and options in a text's inline code."""
    prose = re.sub("```.*?```", "", text, flags=re.DOTALL)
    return {w for code in re.findall("`([^`]+)`", prose) for w in re.findall(r"[\w-]+", code)}


def get_option_names(command):
    options = (p for p in command.params if isinstance(p, click.Option) and not p.hidden)
    return {word for option in options for word in option.opts}


@pytest.fixture(scope="module")
def collection(tmp_path_factory):
    directory = tmp_path_factory.mktemp("manual")
    make_collection(directory / "images")
    shutil.copy(directory / "images/maze/1.png", directory / "images/maze/again.png")
    shutil.copy(directory / "images/bark/1.png", directory / "img.png")
    save_image(directory / "pages/page.png", make_texture())
    run_rotex("index", "images", cwd=directory)
    return directory


@pytest.fixture
def images(collection):
    shutil.copytree(collection, ".", dirs_exist_ok=True)


def test_the_option_reference_is_current():
    render_reference = runpy.run_path(ROOT / "docs/generate_cli_reference.py")["render_reference"]
    assert PAGES["docs/cli.md"] == render_reference(), "run docs/generate_cli_reference.py"


@pytest.mark.parametrize("name", group.commands)
def test_each_option_is_documented_and_each_help_has_examples(name):
    command = group.commands[name]
    assert get_option_names(command) <= get_code_words(PAGES["docs/cli.md"])
    assert all(option.help for option in command.params if isinstance(option, click.Option))
    assert re.search(rf"Examples:\n +rotex {name}", command.get_help(click.Context(command)))


@pytest.mark.parametrize("name", PAGES)
def test_no_table_lists_an_option_that_does_not_exist(name):
    listed = set(re.findall(r"^\| (?:`-\w`, )?`(--[\w-]+)", PAGES[name], re.MULTILINE))
    assert listed - {"--help"}.union(*map(get_option_names, group.commands.values())) == set()


@pytest.mark.parametrize("name", [n for n in dir(Index) if n[0] != "_" and n != "catalog"])
def test_each_call_of_the_api_is_documented_with_its_arguments(name):
    base_name = name.removesuffix("_each")
    relevant_pages = [
        text for text in PAGES.values() if re.search(rf"[`.]{base_name}(_each)?\(", text)
    ]
    arguments = set(inspect.signature(getattr(Index, name)).parameters) - {"self", "options"}
    assert relevant_pages and arguments - set().union(*map(get_code_words, relevant_pages)) == set()


@pytest.mark.parametrize("name", registry.REGISTRY)
def test_each_setting_is_documented_with_its_default(name):
    lines = (line for text in PAGES.values() for line in text.splitlines())
    method = registry.create_method(name)
    documented = {
        row[2].strip(" `"): row[3].strip(" `")
        for row in (line.split("|") for line in lines if line.startswith("| `"))
        if f"`{name}`" in row[1] and row[2].strip(" `") in method.get_settings()
    }
    assert documented.keys() == method.get_settings().keys()
    path_settings = getattr(method, "path_settings", ())
    defaults = {key: value for key, value in documented.items() if key not in path_settings}
    assert registry.create_method(name, defaults) == method


def test_everything_in_an_index_is_documented(indexed_directory):
    names = [*METADATA_DTYPE.names, *(field.name for field in dataclasses.fields(Manifest))]
    with h5py.File(indexed_directory / "rotex.h5") as file:
        # The arrays of `references` are a private cache, named by a hash of their inputs.
        file.visit(lambda name: names.extend(re.sub("(?<=references)/.*", "", name).split("/")))
        for rows in (method["rows"] for method in file["methods"].values()):
            names += rows.dtype.names or ()
    assert set(names) - get_code_words(PAGES["docs/index-format.md"]) == set()


def run_example(*command):
    environment = os.environ | {"PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, process.stderr
    return process.stdout


EXPECTED_OUTPUT = {
    "docs/commands.md": [r"images/bark/1.png\n.*\nimages/maze/0.png\n", r"\(4, \d+\)"],
    "docs/indexing.md": ['{"rough":1,"smooth":2}'],
    "docs/index-format.md": [r"images/bark/0.png \(\d, 128\)"],
    "docs/python.md": [
        r"\[\('images/bark/1.png', (89\.9\d*|90\.0\d*)\)\]",
        "img.png images/maze/.*\nmissing.png No such file.*\nribs",
        r"accuracy 1\.0",
    ],
}


@pytest.mark.parametrize(
    "name", [name for name in MANUAL if get_code_blocks(name, "sh|bash|python")]
)
def test_the_examples_run(name, images):
    """A page's shell blocks in order, and then its Python blocks, in one directory."""
    lines = "".join(get_code_blocks(name, "sh|bash")).splitlines()
    if name == "README.md":  # .ci/run runs the lines that install
        lines = [line for line in lines if line.startswith("rotex ")]
    out = run_example("bash", "-c", PROLOGUE + "\n".join(lines))
    out += run_example(sys.executable, "-c", "\n".join(get_code_blocks(name, "python")))
    for pattern in EXPECTED_OUTPUT.get(name, ()):
        assert re.search(pattern, out)


def install_example_module(package, module, monkeypatch):
    """Put a module of the architecture page in a package."""
    (code,) = (
        b for b in get_code_blocks("docs/architecture.md", "python") if f'name = "{module}"' in b
    )
    Path(f"{module}.py").write_text(code)
    monkeypatch.setattr(f"{package}.__path__", [*sys.modules[package].__path__, os.getcwd()])


def test_the_new_method_of_the_manual_works_everywhere(images, monkeypatch):
    install_example_module("rotex_cli.features", "histogram", monkeypatch)
    monkeypatch.setitem(registry.REGISTRY, "histogram", "histogram:GrayHistogram")
    scores = (
        Index().evaluate(["histogram", "histogram+edge"], settings={"histogram.bins": 32}).scores
    )
    assert [score.accuracy > 80 for score in scores] == [True, True]


def test_the_new_stage_of_the_manual_is_fitted_stored_and_kept_current(images, monkeypatch):
    def load_model():
        with Snapshot(IndexPaths(None)) as snapshot:
            return dict(snapshot.get_model("centroids"))

    install_example_module("rotex_cli.stages", "centroids", monkeypatch)
    monkeypatch.setitem(stages.STAGES, "centroids", "centroids:Centroids")
    fitted_on_demand = load_model()
    assert Index().update().read == 0 and "centroids" in Index().info()["stages"]
    with h5py.File("rotex.h5") as file:
        np.testing.assert_array_equal(file["stages/centroids/means"], fitted_on_demand["means"])
    np.testing.assert_allclose(
        load_model()["means"][0],
        Index().features("texture", label="bark").vector.mean(0),
        atol=1e-6,
    )
    Index().update(exclude="ribs")
    assert load_model()["classes"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", PAGES)
def test_links_resolve(name):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name]):
        linked = (ROOT / name).parent / target if target else ROOT / name
        assert linked.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
            ]


def test_shell_completion():
    environment = {
        "_ROTEX_COMPLETE": "bash_complete",
        "COMP_WORDS": "rotex query -m ga",
        "COMP_CWORD": "3",
    }
    assert subprocess.check_output([COMMAND], env=os.environ | environment) == b"plain,gabor\n"
