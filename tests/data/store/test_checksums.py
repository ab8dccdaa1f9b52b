from itertools import product

import numpy as np
import pytest

from argonne.data.store.checksums import BLOCK_BYTES, CheckedArray, write_checksums
from argonne.errors import UserError


def saved(path, dtype, with_checksums=True):
    """Two and a half blocks of random ids, and the same as an array on disk."""
    values = np.random.default_rng(0).integers(0, 60_000, 5 * BLOCK_BYTES // 2 // np.dtype(dtype).itemsize, dtype)
    values.tofile(path)
    if with_checksums:
        write_checksums(path)
    return values, CheckedArray(path, values.dtype)


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32])
@pytest.mark.parametrize("with_checksums", [True, False])
def test_slices_across_block_boundaries_equal_those_of_numpy(tmp_path, dtype, with_checksums):
    values, array = saved(tmp_path / "ids", dtype, with_checksums)
    block = BLOCK_BYTES // values.itemsize
    edges = [None, *(edge + shift for edge in (0, block, 2 * block, len(values)) for shift in (-1, 0, 1))]
    for start, stop in product(edges, edges):
        np.testing.assert_array_equal(array[start:stop], values[start:stop], strict=True)


def test_an_open_array_outlives_its_file(tmp_path):
    values, array = saved(tmp_path / "ids", np.uint16)
    (tmp_path / "ids").unlink()
    np.testing.assert_array_equal(array[:], values)


@pytest.mark.parametrize("with_checksums", [True, False])
def test_a_file_that_is_truncated_while_open_gives_an_error(tmp_path, with_checksums):
    _, array = saved(tmp_path / "ids", np.uint16, with_checksums)
    (tmp_path / "ids").write_bytes(b"")
    with pytest.raises(UserError, match="ids is truncated or damaged"):
        array[:10]
