"""MkDocs hooks that bring in the pages outside docs/, whose links must also work in a clone."""

import pathlib
import posixpath
import re
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = pathlib.Path(__file__).parents[2]
# Paths in the repository, and in the site.
MOVED = {
    "README.md": "index.md",
    "CONTRIBUTING.md": "contributing.md",
    "CHANGELOG.md": "changelog.md",
} | {
    f"examples/{script.name}": f"examples/{script.stem}.md" for script in ROOT.glob("examples/*.py")
}
ORIGINS = {page: path for path, page in MOVED.items()}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path, page in MOVED.items():
        text, inclusion = (ROOT / path).read_text("utf-8"), InclusionLevel.INCLUDED
        if path.endswith(".py"):
            text, inclusion = f"# {path}\n\n```python\n{text}```\n", InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, page, content=text, inclusion=inclusion))
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    here = page.file.src_uri
    folder = posixpath.dirname(ORIGINS.get(here, f"docs/{here}"))

    def in_site(link: re.Match[str]) -> str:
        path = posixpath.normpath(posixpath.join(folder, link[0]))
        target = MOVED.get(path, path.removeprefix("docs/"))
        return posixpath.relpath(target, posixpath.dirname(here) or ".")

    return re.sub(r"(?<=\]\()[\w./-]+\.(?:md|png|py)(?=[#)])", in_site, markdown)
