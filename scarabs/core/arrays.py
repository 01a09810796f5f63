"""What NumPy lacks or does too slowly. Lists of given `lengths` lie end to end in one array."""

import numpy as np


def distinct(numbers: np.ndarray) -> np.ndarray:
    """In order. `np.unique` hashes them, which takes many times as long as sorting."""
    numbers = np.sort(numbers)
    return np.delete(numbers, 1 + np.flatnonzero(numbers[1:] == numbers[:-1]))


def starts_of(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths) - lengths


def owners_of(lengths: np.ndarray) -> np.ndarray:
    """For each element, the number of its list."""
    return np.repeat(np.arange(len(lengths)), lengths)


def places_of(lengths: np.ndarray) -> np.ndarray:
    """For each element, its place in its list."""
    return np.arange(lengths.sum()) - np.repeat(starts_of(lengths), lengths)


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """So many numbers from each start on, end to end."""
    return np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())


def first_of_group(*columns: np.ndarray) -> np.ndarray:
    """For sorted rows: which of them differ from the row before in any of the columns."""
    is_first = np.ones(len(columns[0]), bool)
    is_first[1:] = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return is_first
