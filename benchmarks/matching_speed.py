"""The time and memory of `locate` and `dupes`, as whole processes."""

from pathlib import Path

from benchmarks import matching, sets
from benchmarks.harness import (
    IMPORT_BASELINE,
    build_fresh_index,
    choose_sample_size,
    format_duration,
    measure_command,
    measure_interleaved,
    measure_rotex,
    print_table_header,
    print_table_row,
    run_benchmarks,
)
from benchmarks.large_index import build_large_index


def prepare_large_index(data):
    """Return the image count and the path of an index of photographs' tiles, building it once."""
    image_count = choose_sample_size(100_000, 10_000)
    if not Path(path := f"tiles{image_count}.h5").exists():
        build_large_index(data / "photos", path, image_count, ["tiles"])
    return image_count, path


def time_locate(data):
    image_count, path = prepare_large_index(data)
    (crop,) = matching.save_crops(sets.list_files(data / "photos"), 1)
    if not measure_rotex("locate", crop, "--index", path).output:
        raise SystemExit(f"{crop} was not located")
    command, baseline = measure_interleaved(
        5,
        lambda: measure_rotex("locate", crop, "--index", path),
        lambda: measure_command(*IMPORT_BASELINE),
    )
    print_table_header("`locate`, one crop", "Time", "Bare imports", "Ratio", "Peak MB")
    durations = format_duration(command.seconds), format_duration(baseline.seconds)
    ratio = command.seconds / baseline.seconds
    print_table_row(f"{image_count:,} photographs", *durations, ratio, round(command.megabytes))


def print_dupes_time(name, index_path, indexing_seconds):
    command = measure_rotex("dupes", "--index", index_path)
    durations = format_duration(command.seconds), format_duration(indexing_seconds)
    ratio = f"{command.seconds / indexing_seconds:.2f}"
    print_table_row(name, *durations, ratio, round(command.megabytes))


def time_dupes(data):
    """The large index is synthesized, so its indexing time is extrapolated from the photographs."""
    print_table_header("Images", "`dupes`", "`index -m tiles`", "Ratio", "Peak MB")
    for name in "logos", "photos":
        indexing = build_fresh_index("timed.h5", data / name, "-m", "tiles")
        print_dupes_time(f"1,100 {name}", "timed.h5", indexing.seconds)
    image_count, path = prepare_large_index(data)
    print_dupes_time(f"{image_count:,} photos", path, indexing.seconds * image_count / 1100)


if __name__ == "__main__":
    run_benchmarks(__doc__, {"locate": time_locate, "dupes": time_dupes})
