"""Speed and memory, each interleaved with its baseline in the same run.

The table `baseline` compares CPU time with another installation of rotex. Set ROTEX_BASELINE to
the path of that installation's command.
"""

import os
import resource
import shutil
import sys
from functools import partial
from pathlib import Path

from benchmarks import matching, sets
from benchmarks.harness import (
    IMPORT_BASELINE,
    ONE_THREAD,
    ROTEX,
    build_fresh_index,
    choose_sample_size,
    format_duration,
    measure_call,
    measure_command,
    measure_interleaved,
    measure_module,
    measure_rotex,
    print_table_header,
    print_table_row,
    run_benchmarks,
)
from benchmarks.large_index import build_large_index
from benchmarks.serving import start_server
from rotex_cli import Index
from rotex_cli.features import registry

COMPARISON_COLUMNS = "Work", "rotex", "Baseline", "Its time", "Ratio", "Peak MB"


def print_comparison(title, baseline_title, measurement, baseline, as_slowdown=False):
    speedup = baseline.seconds / measurement.seconds
    is_slowdown = as_slowdown or speedup < 1
    print_table_row(
        title,
        format_duration(measurement.seconds),
        baseline_title,
        format_duration(baseline.seconds),
        f"{1 / speedup:.2f} times as long" if is_slowdown else f"{speedup:.3g} times faster",
        f"{measurement.megabytes:.0f} against {baseline.megabytes:.0f}",
    )


def bind_kernel(*arguments, env=ONE_THREAD):
    """Return a function that measures one workload of `benchmarks.kernels`."""
    return partial(measure_module, "kernels", *arguments, env=env)


def bind_lbp_script(directory):
    command = sys.executable, "-m", "benchmarks.peers", directory
    return partial(measure_command, *command, env=ONE_THREAD)


def compare_with_imports(title, *arguments):
    functions = partial(measure_rotex, *arguments), partial(measure_command, *IMPORT_BASELINE)
    measurements = measure_interleaved(choose_sample_size(15, 5), *functions)
    print_comparison(title, "bare imports", *measurements, as_slowdown=True)


def copy_as_query(path):
    """Return a copy of `path` outside any index, so that a query has to decode it."""
    return shutil.copyfile(path, f"query{Path(path).suffix}")


def measure_cpu_time(executable, index_path, command, *arguments):
    """Measure a rotex command's user and system time, including its workers."""
    if command == "index" and arguments:
        Path(index_path).unlink(missing_ok=True)
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    # An empty PYTHONPATH keeps the other installation from importing this checkout.
    measurement = measure_command(
        executable, command, *arguments, "--index", index_path, env={"PYTHONPATH": ""}
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return measurement._replace(seconds=seconds)


def compare_with_baseline(data):
    if not (baseline := os.environ.get("ROTEX_BASELINE")):
        print("Skipped `baseline`: set ROTEX_BASELINE to another rotex command", file=sys.stderr)
        return
    version = measure_command(baseline, "--version", env={"PYTHONPATH": ""}).output.split()[-1]
    count, round_count = 400, choose_sample_size(3, 1)
    photos, all_methods = sets.make_medium_photos(data, count), "texture,color,regions,tiles"
    paths = sets.list_files(photos)
    print_table_header(f"CPU time, {count:,} photographs", *COMPARISON_COLUMNS[1:])
    for title, arguments, repeat_count in [
        (f"`index -m {all_methods}`", ["index", photos, "-m", all_methods], 1),
        ("Default `index`", ["index", photos], 1),
        ("`index`, nothing changed", ["index"], 3),
        ("`query`", ["query", copy_as_query(paths[0])], 3),
        ("`query -n 400`, 50 queries", ["query", *paths[:50], "-n", 400], 1),
    ]:
        measurements = measure_interleaved(
            round_count * repeat_count,
            partial(measure_cpu_time, ROTEX, "current.h5", *arguments),
            partial(measure_cpu_time, baseline, "baseline.h5", *arguments),
        )
        print_comparison(title, version, *measurements)


def measure_features(data):
    small, round_count = sets.make_small_files(data), choose_sample_size(3, 1)
    print_table_header(*COMPARISON_COLUMNS)
    gabor = measure_interleaved(round_count, bind_kernel("gabor"), bind_kernel("direct_gabor"))
    print_comparison("`gabor` features", "108 inverse FFTs", *gabor)
    for title, directory in ("128-pixel tiles", small), ("photographs", data / "photos"):
        kernels = (bind_kernel(name, directory) for name in ("texture", "lbp", "dinov2"))
        texture, lbp, dinov2 = measure_interleaved(round_count, *kernels)
        print_comparison(f"`texture` features, {title}", "LBP", texture, lbp)
        print_comparison("The same", "DINOv2-small in PyTorch", texture, dinov2)


def measure_indexing(data):
    small, photos = sets.make_small_files(data), data / "photos"
    round_count = choose_sample_size(3, 1)
    print_table_header(*COMPARISON_COLUMNS)
    texture, default, lbp = measure_interleaved(
        round_count,
        partial(build_fresh_index, "small.h5", small, "-m", "texture", "--jobs", 1),
        partial(build_fresh_index, "small.h5", small),
        bind_lbp_script(small),
    )
    print_comparison("`index -m texture --jobs 1`, 2,640 tiles", "an LBP script", texture, lbp)
    print_comparison("Default `index`, the same", "an LBP script", default, lbp)
    default, lbp = measure_interleaved(
        round_count, partial(build_fresh_index, "photos.h5", photos), bind_lbp_script(photos)
    )
    print_comparison("Default `index`, 1,100 photographs", "an LBP script", default, lbp)


def measure_large_files(data):
    print_table_header(*COMPARISON_COLUMNS)
    for title, directory in {
        "Default `index`, 60 JPEGs of 12 megapixels": sets.make_large_files(data),
        "The same, of enlarged photographs": sets.make_smooth_files(data),
    }.items():
        measurements = measure_interleaved(
            choose_sample_size(3, 1),
            partial(build_fresh_index, "large.h5", directory),
            bind_kernel("pillow_decoding", directory),
        )
        print_comparison(title, "decoding them in Pillow", *measurements)


def measure_startup(data):
    small, index_option = sets.make_small_files(data), ("--index", "small.h5")
    measure_rotex("index", small, *index_option)
    query = copy_as_query(sets.list_files(small)[0])
    print_table_header(*COMPARISON_COLUMNS)
    compare_with_imports("`index`, nothing changed", "index", *index_option)
    compare_with_imports("`--help`", "--help")
    compare_with_imports("`query`, 2,640 images", "query", query, *index_option)
    compare_with_imports("`classify`, the same", "classify", query, *index_option)


def measure_locate(data):
    photos, crop_count = data / "photos", 100
    matching.save_crops(sets.list_files(photos), crop_count)
    build_fresh_index("photos.h5", photos, "-m", "tiles")
    print_table_header(*COMPARISON_COLUMNS)
    command, api, sift = measure_interleaved(
        1,
        partial(measure_rotex, "locate", "crops", "--index", "photos.h5"),
        bind_kernel("locate", "photos.h5", "crops", env=None),
        bind_kernel("sift", photos, "crops", env=None),
    )
    command = command._replace(seconds=command.seconds / crop_count)
    print_comparison("`locate`, a crop among 1,100 photographs", "SIFT against each", command, sift)
    print_comparison("The same, one crop per API call", "SIFT against each", api, sift)


def measure_million(data):
    small, count = sets.make_small_files(data), choose_sample_size(1_000_000, 100_000)
    index_path = build_large_index(small, "million.h5", count)
    first_path = sets.list_files(small)[0]
    query, index_option = copy_as_query(first_path), ("--index", index_path)
    print_table_header(*COMPARISON_COLUMNS)
    compare_with_imports(f"`query`, {count:,} images", "query", query, *index_option)
    compare_with_imports("`classify`, the same", "classify", query, *index_option)
    kernels = (bind_kernel(name, index_path, env=None) for name in ("search", "faiss_search"))
    measurements = measure_interleaved(3, *kernels)
    print_comparison(f"1,000 searches of {count:,} vectors", "faiss `IndexFlatIP`", *measurements)
    print_table_header(f"On {count:,} images, five methods", "Time", "Peak MB")
    evaluation = "evaluate -m texture,gabor --queries 500"
    for title, arguments in {
        "`query` with 660 image files": ["query", sets.make_brodatz_44(data, 0)[1]],
        "`info --check`": ["info", "--check"],
        "`index`, nothing changed": ["index"],
        "`index`, adding 60 images": ["index", first_path.parent],
        f"`{evaluation}`": evaluation.split(),
    }.items():
        seconds, megabytes, _ = measure_rotex(*arguments, *index_option)
        print_table_row(title, format_duration(seconds), round(megabytes))


def measure_growth(data):
    """Time the commands that read the whole collection, on blends of photographs' descriptors."""
    photos, counts = data / "photos", choose_sample_size((10_000, 100_000), (2000, 20_000))
    query = copy_as_query(sets.list_files(photos)[0])
    commands = {
        "`group`": ["group"],
        "`classify --audit`": ["classify", "--audit"],
        "`query --expand`": ["query", query, "--expand"],
        "`index -m graph`": ["index", "-m", "graph"],
        "`query --expand`, with the graph": ["query", query, "--expand"],
    }
    columns = []
    for count in counts:
        index_option = "--index", build_large_index(photos, f"growth{count}.h5", count)
        columns.append([measure_rotex(*command, *index_option) for command in commands.values()])
    print_table_header("Images", *(f"{count:,}" for count in counts), "Ratio", "Peak MB")
    for title, smaller, larger in zip(commands, *columns, strict=True):
        durations = format_duration(smaller.seconds), format_duration(larger.seconds)
        print_table_row(
            title, *durations, larger.seconds / smaller.seconds, round(larger.megabytes)
        )


def make_size_samples(data):
    """Return, by title, a directory of 24 files in 4 classes for each size of image."""
    sources = {
        "128-pixel tiles": sets.list_files(sets.make_small_files(data))[::15],
        "Photographs": sets.list_files(data / "photos")[::40],
        "12 megapixels": sets.list_files(sets.make_large_files(data)),
    }
    directories = {title: Path(f"size{number}") for number, title in enumerate(sources)}
    for title, paths in sources.items():
        for index, path in enumerate(paths[:24]):
            class_directory = directories[title] / str(index // 6)
            class_directory.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, class_directory / f"{index}{path.suffix}")
    return directories


def measure_methods(data):
    directories = make_size_samples(data)
    names = [name for name in registry.REGISTRY if name != "dino"]  # it has its own benchmark
    print_table_header("Milliseconds per image, one core", *directories)
    columns = [
        bind_kernel("methods", path, *names)().output.split() for path in directories.values()
    ]
    for title, *seconds in zip(["decoding", *map("`{}`".format, names)], *columns, strict=True):
        print_table_row(title, *(f"{float(f'{1000 * float(text):.2g}'):g}" for text in seconds))


def iterate_command_timings(directory):
    """Yield each command's title, and its seconds as a process, by the API and by the server."""
    index, query = Index("api.h5"), copy_as_query(sets.list_files(directory)[0])
    methods, body = [*registry.DEFAULT_INDEX_METHODS, "tiles", "regions"], Path(query).read_bytes()
    Path("api.h5").unlink(missing_ok=True)
    command = build_fresh_index("command.h5", directory, "-m", ",".join(methods))
    yield "index", [command, measure_call(partial(index.update, directory, methods))]
    with start_server("command.h5") as (_, send_request):
        for title, arguments, call_api, url in [
            ("query", [query], partial(index.query, query), "query"),
            ("query --angles", [query], partial(index.query, query, angles=True), "query?angles=1"),
            ("query --expand", [query], partial(index.query, query, expand=True), "query?expand=1"),
            ("classify", [query], partial(index.classify, query), "classify"),
            ("classify --audit", [], index.audit, "classify?audit=1"),
            ("group", [], index.group, "group"),
            ("locate", [query], partial(index.locate, query), "locate"),
            ("dupes", [], index.dupes, "dupes"),
            ("find", [query], partial(index.find, query), "find"),
            ("segment", [query, "--out", "masks"], partial(index.segment, query), "segment"),
            ("outliers", [query], partial(index.outliers, query), "outliers"),
            ("evaluate --noise 50", [], partial(index.evaluate, noise=50), None),
            ("info", [], index.info, "info"),
        ]:
            calls = [call_api]
            if url:
                calls.append(partial(send_request, f"/api/{url}", body if arguments else None))
            # Imports are paid only once. The server would answer a repeated job from its cache.
            for call in calls if arguments else calls[: title == "group"]:
                call()
            command = measure_rotex(*title.split(), *arguments, "--index", "command.h5")
            yield title, [command, *map(measure_call, calls)]


def measure_all_commands(data):
    directories, cells = make_size_samples(data), {}
    for directory in directories.values():
        for title, measurements in iterate_command_timings(directory):
            durations = (format_duration(measurement.seconds) for measurement in measurements)
            cells.setdefault(f"`{title}`", []).append(" / ".join(durations))
    print_table_header("24 images: command / Python API / server", *directories)
    for title, row in cells.items():
        print_table_row(title, *row)


TABLES = {
    "baseline": compare_with_baseline,
    "features": measure_features,
    "indexing": measure_indexing,
    "large": measure_large_files,
    "commands": measure_startup,
    "locate": measure_locate,
    "million": measure_million,
    "growth": measure_growth,
    "methods": measure_methods,
    "everything": measure_all_commands,
}

if __name__ == "__main__":
    run_benchmarks(__doc__, TABLES)
