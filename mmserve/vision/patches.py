"""Where each patch lies in its image, and the order in which a tower reads the patches.

A MediaSpan's pixels are [patches, 3, patch_size ** 2] in token order: the tokens row by row, and
the square of patches in each token row by row. Merging patches into tokens is then a reshape.
For a pair of frames, the last axis holds the first frame's patch and then the second's.
"""

import numpy as np
from numpy.typing import NDArray

# Runs of equal windows, as (windows in the run, patches in each).
Windows = list[tuple[int, int]]


def cut_patches(image: NDArray[np.uint8], patch_size: int, merge_size: int) -> NDArray[np.uint8]:
    """[3, height, width] to a span's pixels. A border narrower than a patch is dropped."""
    side = patch_size * merge_size
    rows, columns = image.shape[1] // side, image.shape[2] // side
    image = image[:, : rows * side, : columns * side]
    image = image.reshape(3, rows, merge_size, patch_size, columns, merge_size, patch_size)
    return image.transpose(1, 4, 2, 5, 0, 3, 6).reshape(-1, 3, patch_size**2)


def patch_coordinates(grid: tuple[int, int], merge_size: int) -> NDArray[np.int64]:
    """[2, patches]: each patch's row and column, in token order."""
    rows, columns = grid[0] // merge_size, grid[1] // merge_size
    coordinates = np.indices(grid).reshape(2, rows, merge_size, columns, merge_size)
    return coordinates.transpose(0, 1, 3, 2, 4).reshape(2, -1)


def window_order(
    coordinates: NDArray[np.int64], window_side: int
) -> tuple[NDArray[np.int64], Windows]:
    """An order of the patches that keeps each window, and the windows of each size, together.

    The edges cut windows short, so there are at most four sizes. A token's patches stay adjacent.
    """
    rows, columns = coordinates // window_side
    window = rows * (columns.max() + 1) + columns
    sizes = np.bincount(window)
    order = np.lexsort((window, sizes[window]))
    lengths, counts = np.unique(sizes, return_counts=True)
    return order, list(zip(counts.tolist(), lengths.tolist(), strict=True))
