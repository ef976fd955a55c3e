"""Leads to the kernels in a checkout, where they are a top-level folder.

An installed package has that folder in this file's place.
"""

import pathlib

__path__ = [str(pathlib.Path(__file__).resolve().parents[1] / "pallas_kernels")]
