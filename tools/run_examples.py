"""Run the manual's worked examples, and redraw their pictures: ``python -m tools.run_examples``."""

import contextlib
import re
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import Any

from bids_petvae.cli import simulate

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
EXAMPLE_PAGES = ("example-clinic.md", "example-trial.md")


def run_example(page_name: str, work_directory: Path) -> dict[str, Any]:
    """Run the code blocks of ``page_name`` in ``work_directory``, and return their variables."""
    page = (DOCS_DIRECTORY / page_name).read_text()
    namespace: dict[str, Any] = {}
    with contextlib.chdir(work_directory):
        for language, code in re.findall(r"```(sh|python)\n(.*?)```", page, re.S):
            if language == "python":
                exec(code, namespace)
                continue
            program, *arguments = shlex.split(code.replace("\\\n", ""))
            if program != "bids_petvae_simulate" or simulate.main(arguments):
                raise RuntimeError(f"{page_name}: expected a valid simulation, but got {code!r}.")
    return namespace


def list_pictures(page_name: str) -> list[str]:
    """List the files in ``docs/images`` that ``page_name`` shows, which its code saves."""
    return re.findall(r"\]\(images/(.+?)\)", (DOCS_DIRECTORY / page_name).read_text())


def main() -> None:
    """Run each example, and copy its pictures to the manual."""
    for page_name in EXAMPLE_PAGES:
        with tempfile.TemporaryDirectory() as directory:
            run_example(page_name, Path(directory))
            for name in list_pictures(page_name):
                shutil.copy(Path(directory, name), DOCS_DIRECTORY / "images")


if __name__ == "__main__":
    main()
