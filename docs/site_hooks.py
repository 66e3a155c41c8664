"""Adapts the README and the manual's links to the site that MkDocs builds.

The pages' links are written for the repository. On the site, docs/ and the repository's root are
one folder, so a link between the two loses its `docs/` or its `../`.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
OUTSIDE_FILES = ("CHANGELOG.md", "CONTRIBUTING.md", "examples/*.py", "colab/*.ipynb")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the README as the home page, and the other files under their own names."""
    files.append(File.generated(config, "index.md", abs_src_path=str(ROOT / "README.md")))
    for pattern in OUTSIDE_FILES:
        for path in ROOT.glob(pattern):
            name = path.relative_to(ROOT).as_posix()
            files.append(File.generated(config, name, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **unused: object) -> str:
    """Rewrites a page's links for the site's layout."""
    markdown = re.sub(r"\]\((docs/|\.\./)", "](", markdown)
    return markdown.replace("](README.md", "](index.md")
