"""NumPy's .npz. The chosen arrays are held in memory."""

import functools
import lzma
import zipfile
import zlib

import numpy as np

from qdp_jax._readers.arrays import from_named_arrays
from qdp_jax._readers.files import File
from qdp_jax._readers.formats.npy import read_header
from qdp_jax._readers.reader import Reader, Refusal, Selection, check_fits_memory

SUFFIXES = (".npz",)


def open_file(file: File, selection: Selection) -> Reader:
    try:
        with file.open() as handle, zipfile.ZipFile(handle) as archive:
            loaders = {
                member.filename.removesuffix(".npy"): functools.partial(_load, archive, member)
                for member in archive.infolist()
            }
            return from_named_arrays(loaders, selection)
    # zipfile raises RuntimeError for encryption and for methods of compression that it lacks.
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, RuntimeError) as error:
        raise ValueError(error) from error


def _load(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    if member.header_offset < 0:
        raise Refusal("its list of contents is corrupt.")
    check_fits_memory(member.file_size, "an array in it")
    with archive.open(member) as stream:
        read_header(stream, member.file_size)
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)
