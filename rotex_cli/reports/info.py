"""The terminal output of `rotex info`."""

import json

from rotex_cli.reports.text import Record, escape_controls

MAX_LISTED_PIXEL_SIZES = 5
TITLE_WIDTH = 9


def _format_settings(settings: Record) -> str:
    """Return the settings as `--set` takes them."""

    def format_value(value: object) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        return json.dumps(value, separators=(",", ":")).strip("[]")

    return " ".join(f"{key}={format_value(value)}" for key, value in settings.items())


def _format_pixel_sizes(info: Record) -> list[str]:
    entries = info["pixel_sizes"]
    known_count = sum(entry["images"] for entry in entries)
    if len(entries) > MAX_LISTED_PIXEL_SIZES:
        smallest, largest = entries[0]["pixel_size_um"], entries[-1]["pixel_size_um"]
        lines = [f"{smallest:g} to {largest:g} um: {known_count}"]
    else:
        lines = [f"{entry['pixel_size_um']:g} um: {entry['images']}" for entry in entries]
    if 0 < known_count < info["images"]:
        lines.append(f"unknown: {info['images'] - known_count}")
    return lines


def format_info(info: Record) -> str:
    """Return the result of `Index.info` as titled sections. Empty sections are left out."""
    sections = {
        "images": [f"{info['images']} ({info['textureless']} textureless)"],
        "pixel": _format_pixel_sizes(info),
        "sources": info["sources"],
        "exclude": info["exclude"],
        "pattern": [info["label_pattern"]] if info["label_pattern"] else [],
        "file": [info["label_file"]] if info["label_file"] else [],
        "labels": [f"{label}: {count}" for label, count in info["labels"].items()] or ["none"],
        "methods": [f"{name} {_format_settings(s)}" for name, s in info["methods"].items()],
        "stages": [", ".join(info["stages"])] if info["stages"] else [],
        "skipped": [f"{file['path']}: {file['reason']}" for file in info["skipped"]] or ["none"],
        "index": [
            f"format {info['format_version']}, {info['bytes'] / 1e6:.1f} MB, "
            f"working resolution {info['resolution']}"
        ],
    }
    return "".join(
        f"{'' if line_index else title:{TITLE_WIDTH}}{escape_controls(line)}".rstrip() + "\n"
        for title, lines in sections.items()
        for line_index, line in enumerate(lines)
    )
