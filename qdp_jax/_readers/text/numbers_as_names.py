"""Whether a first line of numbers could be the columns' names. The answer only ever refuses.

Each function takes the cells of the numeric columns, in that line and in the rows below it, and
returns the reason for doubt, or None.
"""

import itertools
import re
from collections.abc import Callable, Sequence

import numpy as np

from qdp_jax._readers.text.numbers import finite_values

Cells = Sequence[str]

# Fewer numbers than this are too often in order by chance.
_MANY = 8


def at_the_top(cells: Cells, below: Sequence[Cells]) -> str | None:
    """For a line with no header above it."""
    if count_up(cells, 0):
        return "it counts up from 0, as a header written by pandas does"
    if list(cells) == ["False", "True"]:
        return "pandas names dummy columns False and True"
    if len(set(cells)) < len(cells):
        return None

    def is_unlike_most(has_trait: Callable[[Cells], bool]) -> bool:
        return has_trait(cells) and 2 * sum(map(has_trait, below)) < len(below)

    if is_unlike_most(_are_whole):
        return "its numbers are whole, and those below are not"
    if is_unlike_most(_are_a_series):
        return "its numbers form a series, and those below do not"
    return _if_larger(cells, below)


def under_a_header(cells: Cells, below: Sequence[Cells]) -> str | None:
    """For a line that follows a header, and so takes more to doubt."""
    if len(set(cells)) < max(2, len(cells)) or len(below) < 2:
        return None
    if _are_whole(cells) and not any(_are_whole([cell]) for cell in itertools.chain(*below)):
        return "its numbers are whole, and none below is"
    return _if_larger(cells, below)


def count_up(cells: Cells, start: int) -> bool:
    return bool(cells) and all(cell == str(number) for number, cell in enumerate(cells, start))


def _are_whole(cells: Cells) -> bool:
    """Whether those that are not null are written with no decimal mark."""
    numbers = [cell for cell in cells if re.search("[0-9]|(?i:true|false)", cell)]
    return bool(numbers) and all(re.fullmatch("[-+]?[0-9]+", cell) for cell in numbers)


def _are_a_series(cells: Cells) -> bool:
    """Whether they are like years or wavelengths: evenly spaced, or many and in order."""
    steps = np.diff(finite_values(cells))
    if len(steps) < 2:
        return steps.tolist() == [1]
    is_in_order = (steps > 0).all() or (steps < 0).all()
    return bool(is_in_order and (len(steps) + 1 >= _MANY or np.allclose(steps, steps[0], atol=0)))


def _if_larger(cells: Cells, below: Sequence[Cells]) -> str | None:
    own = finite_values(cells)
    others = (abs(value) for row in below for value in finite_values(row))
    first_two = list(itertools.islice(others, 2))
    if not own or len(first_two) < 2:
        return None
    if all(2 * value < min(own) for value in itertools.chain(first_two, others)):
        return "its numbers are all over twice as large as any below"
    return None
