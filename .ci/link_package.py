"""Lay the source folders out as the installed package, in links, for tools that cannot map them."""

import shutil
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def link_package(destination: Path) -> None:
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    shutil.rmtree(destination / "attnc", ignore_errors=True)
    for package, folder in settings["tool"]["setuptools"]["package-dir"].items():
        for source in (ROOT / folder).rglob("*.py"):
            link = destination.joinpath(*package.split("."), source.relative_to(ROOT / folder))
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(source)


if __name__ == "__main__":
    link_package(Path(sys.argv[1]))
