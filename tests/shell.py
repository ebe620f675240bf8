"""Running the installed command."""

import json
import subprocess
import sysconfig
from pathlib import Path

SCRIPTS = Path(sysconfig.get_path("scripts"))
COMMAND = str(SCRIPTS / "rotex")
ROOT = Path(__file__).parent.parent


def run_rotex(*arguments, status=0, stdin=b"", **options):
    """Run rotex and check its exit `status` (None: any). `out` and `err` are the decoded output."""
    process = subprocess.run(
        [COMMAND, *map(str, arguments)], input=stdin, capture_output=True, timeout=120, **options
    )
    process.out, process.err = (
        data.decode(errors="surrogateescape") for data in (process.stdout, process.stderr)
    )
    assert "Traceback" not in process.err and "a fault in rotex" not in process.err, process.err
    assert status in (None, process.returncode), process.err
    return process


def read_records(*arguments, **options):
    return [
        json.loads(line)
        for line in run_rotex(*arguments, "--format", "jsonl", **options).stdout.splitlines()
    ]


def run_expecting_error(*arguments, **options):
    """Return the one error line of a command that must exit with status 2."""
    process = run_rotex(*arguments, status=2, **options)
    assert process.out == ""
    (line,) = process.err.splitlines()
    return line
