"""Turns paths, folders, globs and URLs into files, on pyarrow's file systems."""

import dataclasses
import fnmatch
import os
import pathlib
import re
import urllib.parse
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.fs

from qdp_jax._readers.reader import CHANGED, Refusal

_WILDCARD = re.compile(r"[*?[]")


@dataclasses.dataclass(frozen=True)
class File:
    name: str  # For messages: a URL's credentials and options are left out.
    path: str
    size: int
    system: pa.fs.FileSystem
    version: tuple = ()  # Differs after a write. `current` fills it in.
    suffix: str = ""  # Of its format, which its name may not tell.

    @property
    def is_local(self) -> bool:
        return isinstance(self.system, pa.fs.LocalFileSystem)

    def open(self, mapped: bool = False) -> pa.NativeFile:
        """Opens the file for random access. A mapping lasts as long as the buffers read from it."""
        if mapped and self.is_local:
            handle = pa.memory_map(self.path)
        else:
            handle = self.system.open_input_file(self.path)
        if handle.size() != self.size:
            handle.close()
            raise Refusal(CHANGED)
        return handle

    def current(self) -> "File | None":
        """The file as it is now, or None if it is gone."""
        try:
            if self.is_local:
                status = os.stat(self.path)
                size, version = status.st_size, [status.st_mtime_ns, status.st_ctime_ns]
            else:
                with self.system.open_input_file(self.path) as handle:
                    size, metadata = handle.size(), handle.metadata()
                version = [metadata.get(key) for key in ("ETag", "etag", "generation")]
        except FileNotFoundError:
            return None
        return dataclasses.replace(self, size=size, version=(size, *version))

    def has_changed(self) -> bool:
        """What is mapped or in memory outlives its file, so one that is gone has not changed."""
        return (self.current() or self).version != self.version


def find(location: str | os.PathLike, *searches: tuple[str, ...]) -> list[File]:
    """The file at `location`, or the files under a folder or glob, in natural order.

    Of a folder's files it takes those with a suffix of the first search that finds any.
    """
    location = os.fsdecode(location)
    system, path, prefix = _resolve(location)
    shown = prefix + path.removeprefix("./")
    found = [system.get_file_info(path)]
    if found[0].type == pa.fs.FileType.NotFound:
        if not _WILDCARD.search(path):
            is_escaped = "://" in location and "%" in location
            hint = " URLs are decoded, so write a % that is part of a name as %25." * is_escaped
            raise FileNotFoundError(f"{shown}: there is no such file or folder.{hint}")
        found = list(_glob(system, path))
    infos: dict[str, pa.fs.FileInfo] = {}
    inside: list[pa.fs.FileInfo] = []
    for info in found:
        if info.type == pa.fs.FileType.Directory:
            inside += _walk(system, info.path)
        elif info.type != pa.fs.FileType.Unknown:
            infos[info.path] = info
    for suffixes in searches:
        if matching := [entry for entry in inside if entry.base_name.lower().endswith(suffixes)]:
            infos |= {entry.path: entry for entry in matching}
            break
    if not infos:
        hint = " To read files of other names, pass their `format`." * bool(inside)
        raise FileNotFoundError(f"{shown}: found no regular file of a known format there.{hint}")
    files = []
    for path in sorted(infos, key=_natural):
        name = prefix + path.removeprefix("./")
        if not infos[path].is_file:
            raise FileNotFoundError(f"{name}: it is a broken link. Restore its file, or remove it.")
        # Not os.path.abspath, which would cancel a link against the ".." after it.
        absolute = path if prefix else str(pathlib.Path(path).absolute())
        files.append(File(name, absolute, infos[path].size, system))
    return files


def _resolve(location: str) -> tuple[pa.fs.FileSystem, str, str]:
    if not location:
        raise FileNotFoundError("The path is empty.")
    if "://" not in location:
        path = os.path.expanduser(location)
        # pyarrow would take a relative path with a colon in it for a URL.
        return pa.fs.LocalFileSystem(), path if os.path.isabs(path) else f"./{path}", ""
    scheme, _, rest = location.partition("://")
    scheme = scheme.lower()
    if scheme not in ("s3", "gs", "file"):
        raise ValueError(
            f"A URL must start with s3://, gs:// or file://, got {scheme}://. Download the file."
        )
    address, mark, options = rest.partition("?")
    host, slash, key = address.partition("/")
    key = urllib.parse.quote(key, safe="/%")
    try:
        system, path = pa.fs.FileSystem.from_uri(f"{scheme}://{host}{slash}{key}{mark}{options}")
    except pa.ArrowInvalid:
        # pyarrow's message repeats the URL, with any secret in it.
        raise ValueError(
            f"Cannot make sense of the {scheme}:// URL. Write {scheme}://bucket/key, and after "
            "a ? only options that pyarrow.fs.FileSystem.from_uri knows."
        ) from None
    return system, path, "" if scheme == "file" else f"{scheme}://"


def _children(system: pa.fs.FileSystem, folder: str) -> list[pa.fs.FileInfo]:
    """Leaves out what tools hide beside data, such as `.DS_Store`, `_SUCCESS` and `_temporary`."""
    entries = system.get_file_info(pa.fs.FileSelector(folder))
    if isinstance(system, pa.fs.LocalFileSystem):
        entries = _with_links_checked(folder, entries)
    return [entry for entry in entries if not entry.base_name.startswith((".", "_"))]


def _with_links_checked(folder: str, entries: list[pa.fs.FileInfo]) -> list[pa.fs.FileInfo]:
    """pyarrow follows links back up the tree, which repeats rows, and leaves broken ones out."""
    with os.scandir(folder) as listed:
        links = [entry for entry in listed if entry.is_symlink()]
    if not links:
        return entries
    here = pathlib.Path(folder)
    above = {os.path.realpath(path) for path in (here, *here.parents)}
    loops = {link.name for link in links if link.is_dir() and os.path.realpath(link) in above}
    broken = [link.path for link in links if not os.path.exists(link)]
    kept = [entry for entry in entries if entry.base_name not in loops]
    return kept + [pa.fs.FileInfo(path, pa.fs.FileType.NotFound) for path in broken]


def _walk(system: pa.fs.FileSystem, folder: str) -> Iterator[pa.fs.FileInfo]:
    for entry in _children(system, folder):
        if entry.type == pa.fs.FileType.Directory:
            yield from _walk(system, entry.path)
        elif entry.type != pa.fs.FileType.Unknown:
            yield entry


def _glob(system: pa.fs.FileSystem, pattern: str) -> Iterator[pa.fs.FileInfo]:
    def match(info: pa.fs.FileInfo, steps: list[str]) -> Iterator[pa.fs.FileInfo]:
        if not steps:
            yield info
        elif info.type == pa.fs.FileType.Directory:
            if steps[0] == "**":
                yield from match(info, steps[1:])
            for entry in _children(system, info.path):
                if steps[0] == "**":
                    yield from match(entry, steps)
                elif entry.base_name == steps[0] or fnmatch.fnmatchcase(entry.base_name, steps[0]):
                    yield from match(entry, steps[1:])

    steps = pattern.rstrip("/").split("/")
    fixed = next(i for i, step in enumerate(steps) if _WILDCARD.search(step))
    return match(system.get_file_info("/".join(steps[:fixed]) or "/"), steps[fixed:])


def _natural(path: str) -> tuple[list[str | int], str]:
    """Sorts part-2 before part-10."""
    pieces = re.split(r"([0-9]+)", path)
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], path
