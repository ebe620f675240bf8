"""Report rendering: a report is one HTML file with embedded images and no scripts."""

import functools
import itertools
import os
from collections.abc import Sequence
from typing import Any

import jinja2
from markupsafe import Markup

from rotex_cli.files import open_replacement
from rotex_cli.reports import files, text, thumbnails

MAX_THUMBNAILS = 3000  # in one report; the text output has every row


def render_template(template: str, **values: Any) -> Markup:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rotex_cli.reports"),
        autoescape=True,
        finalize=lambda value: text.escape_surrogates(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["name"] = os.path.basename
    environment.globals["make_cached_thumbnail"] = functools.cache(thumbnails.make_thumbnail)
    environment.globals["thumbnails"] = thumbnails
    return Markup(environment.get_template(f"{template}.html").render(values))


def count_fitting_sections(sizes: Sequence[int]) -> int:
    """Return how many leading sections fit in a report, given their thumbnail counts."""
    return max(1, sum(total <= MAX_THUMBNAILS for total in itertools.accumulate(sizes)))


def save_report(path: str, *sections: Markup) -> None:
    """Write a report of `sections` to `path`."""
    files.check_report_path(path)
    with open_replacement(path) as file:
        file.write(render_template("page", sections=sections).encode())
