"""Encode files into one .npy file of states, a row each."""

import argparse
import contextlib
import os
from collections.abc import Generator

import jax
import numpy as np
import tqdm

from qdp_jax._cli import options, output
from qdp_jax._core.errors import InvalidRowError
from qdp_jax._eager import from_files, from_host
from qdp_jax._eager.job import Job
from qdp_jax._readers import Cutter, Source, threads

_BATCH_BYTES = 64 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", nargs="+", help="files, folders, globs, or s3:// or gs:// URLs")
    parser.add_argument("-o", "--output", required=True, metavar="FILE.npy")
    options.add_encoding(parser)
    options.add_reading(parser)
    parser.add_argument(
        "--labels",
        nargs=2,
        metavar=("COLUMN", "FILE.npy"),
        help="a column that is no feature, and where to write it",
    )
    parser.add_argument(
        "--dtype",
        choices=["complex64", "complex128", "float32", "float64"],
        default="complex64",
        help="(default: complex64)",
    )
    parser.add_argument(
        "--invalid",
        choices=["raise", "nan", "zero"],
        default="raise",
        help="what becomes of a row that has no state (default: raise)",
    )
    parser.add_argument(
        "--batch-size", type=options.positive, metavar="ROWS", help="(default: 64 MiB of states)"
    )


def run(arguments: argparse.Namespace) -> int:
    label_column, label_file = arguments.labels or (None, None)
    if label_file and os.path.realpath(label_file) == os.path.realpath(arguments.output):
        raise ValueError(f"The states and the labels need a file each, got {label_file} for both.")
    with jax.enable_x64(arguments.dtype in ("complex128", "float64")):
        source, job = from_files.open_job(
            arguments.input,
            arguments.encoding,
            arguments.qubits,
            labels=label_column and options.column(label_column),
            dtype=arguments.dtype,
            invalid=arguments.invalid,
            **options.reading(arguments),
        )
    rows, state_bytes = source.num_rows, job.state_size * job.dtype.itemsize
    batch_size = arguments.batch_size or max(1, _BATCH_BYTES // state_bytes)

    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        # Entered first and so replaced last, after the larger file has safely reached the disk.
        labels_out = label_file and enter(output.replacing(label_file, 0, source.file_names))
        states_out = enter(
            output.replacing(arguments.output, rows * state_bytes, source.file_names)
        )
        progress = enter(tqdm.tqdm(total=rows, unit=" rows", leave=False, disable=None))
        batches = enter(contextlib.closing(threads.run_ahead(_batches(source, job, batch_size), 1)))
        output.write_header(states_out, (rows, job.state_size), job.dtype)
        labels = []
        for states, batch_labels in batches:
            states_out.write(states.data)
            labels += batch_labels
            progress.update(len(states))
        if labels_out:
            np.save(labels_out, _plain(np.concatenate(labels)), allow_pickle=False)
            labels_out.flush()
    print(f"Wrote {rows:,} {job.dtype} states of {job.state_size.bit_length() - 1} qubits.")
    return 0


def _batches(source: Source, job: Job, size: int) -> Generator[tuple[np.ndarray, list[np.ndarray]]]:
    """States that are back on the host, with their labels."""
    with contextlib.closing(source.blocks()) as all_blocks:
        cutter = Cutter(all_blocks)
        for start in range(0, source.num_rows, size):
            count = min(size, source.num_rows - start)
            blocks = list(cutter.take(count))
            try:
                states = from_host.encode_blocks(blocks, count, job, None)
            except InvalidRowError as error:
                raise from_files.located(error, source, start + error.row) from None
            labels = [block.labels.copy() for block in blocks if block.labels is not None]
            source.check_unchanged([range(start, start + count)])
            yield np.ascontiguousarray(states), labels


def _plain(labels: np.ndarray) -> np.ndarray:
    """Python objects as text, which loads without unpickling."""
    return labels.astype(str) if labels.dtype.hasobject else labels
