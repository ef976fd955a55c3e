"""Turns docstrings, which are written to be read with `help`, into Markdown."""

import pathlib
import re
import runpy
from typing import Any

import griffe

# Run by its path, since importing the package would need JAX.
_SHARED = pathlib.Path(__file__).parents[2] / "qdp_jax/_encodings/shared_docs.py"
filled_in = runpy.run_path(str(_SHARED))["filled_in"]


class AsMarkdown(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            prose, found, example = filled_in(obj.docstring.value).partition("\nExample:\n")
            # Two powers in one paragraph would make the text between them bold.
            prose = re.sub(r"(`[^`]*`)|2\*\*(\w+)", lambda m: m[1] or f"2<sup>{m[2]}</sup>", prose)
            # Only under the plural heading is it shown as code.
            obj.docstring.value = f"{prose}\nExamples:\n{example}" if found else prose
