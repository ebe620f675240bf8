"""Recognizing an earlier report, which a new report may replace. It imports no template engine."""

from rotex_cli.files import check_output_path
from rotex_cli.files import open_replacement as open_replacement

REPORT_TITLE = b"<title>rotex report</title>"


def check_report_path(path: str) -> None:
    """Raise `OutputError` if `path` is not writable, or holds anything but a report."""
    check_output_path(path, "report", lambda file: REPORT_TITLE in file.read(1024))
