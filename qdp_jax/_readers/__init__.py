"""Files, tables and arrays as blocks of rows on the host.

`opening` tells what kind of data it is given. `files` finds files, `formats` opens each as a
`reader.Reader`, and `source.Source` joins readers and decodes them on threads. pyarrow is imported
only once a file or table is opened.
"""

from qdp_jax._readers.api import read
from qdp_jax._readers.opening import (
    as_values,
    is_file_or_table,
    is_sliced,
    open_source,
    rereadable,
    vector_as_array,
)
from qdp_jax._readers.reader import AmbiguousTextError, Block, Columns, Cutter, Format, Selection
from qdp_jax._readers.source import Source
from qdp_jax._readers.text_format import TextFormat
from qdp_jax._readers.transform import Transform

__all__ = [
    "AmbiguousTextError",
    "Block",
    "Columns",
    "Cutter",
    "Format",
    "Selection",
    "Source",
    "TextFormat",
    "Transform",
    "as_values",
    "is_file_or_table",
    "is_sliced",
    "open_source",
    "read",
    "rereadable",
    "vector_as_array",
]
