"""Files, tables and arrays as blocks of rows on the host.

`files` finds files, `formats` opens each as a `reader.Reader`, and `source.Source` joins readers
and decodes them on threads. pyarrow is imported only once a file or table is opened.
"""

from qdp_jax._readers.reader import Block, Columns, Cutter, Selection
from qdp_jax._readers.source import Source, is_file_or_table, open_source, read, vector_as_array

__all__ = [
    "Block",
    "Columns",
    "Cutter",
    "Selection",
    "Source",
    "is_file_or_table",
    "open_source",
    "read",
    "vector_as_array",
]
