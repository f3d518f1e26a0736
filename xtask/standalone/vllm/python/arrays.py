"""Arrays of every dtype and layout. `arrays.rs` and `numbers.rs` build the same ones."""

import math
import warnings
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np
import torch

from exchange import Sample, both_ways, refuses_damage
from peer import Peer, require

warnings.filterwarnings("ignore", "ComplexHalf support is experimental")

INTEGERS = [f"{sign}int{bits}" for sign in ("u", "") for bits in (8, 16, 32, 64)]
REALS = [*INTEGERS, "float16", "float32", "float64"]
COMMON = [*REALS, "bool", "complex64", "complex128"]
FLOAT8 = [f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
TORCH = [*COMMON, *FLOAT8, "bfloat16", "complex32", "float4_e2m1fn_x2"]

VIEWS: dict[str, Callable[[Any], Any]] = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.swapaxes(1, 2),
    "permuted": lambda x: x.swapaxes(1, 2).swapaxes(0, 1),
    "narrowed": lambda x: x[:, :, 1:],
    "stepped": lambda x: x[:, :, ::2],
    "broadcast": lambda x: (torch if torch.is_tensor(x) else np).broadcast_to(x[:, :1], x.shape),
    "reversed": lambda x: x[:, ::-1, ::-1],
    "scalar": lambda x: x[1, 1, 1, ...],
    "empty": lambda x: x[:, :0],
}
# Inline in any dtype; framed, and no multiple of a tile; small, but framed by the threshold.
SIZES = [((2, 2, 3), 256), ((3, 67, 45), 256), ((2, 2, 3), 0)]


def numpy_spellings(names: list[str]) -> list[str]:
    return sorted({np.dtype(name).newbyteorder(order).str for name in names for order in "<>"})


def element_size(dtype: str) -> int:
    return int((getattr(torch, dtype) if dtype in TORCH else np.dtype(dtype)).itemsize)


def array(dtype: str, shape: tuple[int, ...], view: str, threshold_bytes: int) -> Sample:
    i = np.arange(math.prod(shape) * element_size(dtype))
    storage = (i * i % 65_521 % (2 if dtype in ("bool", "|b1") else 251)).astype(np.uint8)
    if dtype in TORCH:
        whole = torch.from_numpy(storage).view(getattr(torch, dtype))
    else:
        whole = storage.view(dtype)
    case = {"dtype": dtype, "shape": shape, "view": view, "threshold_bytes": threshold_bytes}
    return Sample("array", case, VIEWS[view](whole.reshape(shape)), threshold_bytes)


def arrays(dtypes: list[str]) -> Iterator[Sample]:
    for dtype in dtypes:
        for view, (shape, threshold_bytes) in product(VIEWS, SIZES):
            # PyTorch has no negative strides.
            if view != "reversed" or dtype not in TORCH:
                yield array(dtype, shape, view, threshold_bytes)
        at_threshold = math.ceil(256 / element_size(dtype))
        for length in (at_threshold - 1, at_threshold):
            yield array(dtype, (1, 1, length), "contiguous", 256)


def exchange(peer: Peer, dtypes: list[str]) -> str:
    num_inline = num_framed = num_damaged = 0
    for sample in arrays(dtypes):
        if both_ways(peer, sample, same_bytes=True) == 1:
            num_inline += 1
        else:
            num_framed += 1
        if sample.value.nbytes:
            num_damaged += refuses_damage(peer, sample)
    return (
        f"{len(dtypes)} dtypes, {num_inline} inline and {num_framed} framed, byte for byte; "
        f"both ends noticed all {num_damaged} flipped bits"
    )


def check_torch(peer: Peer) -> str:
    missing = peer.ask("dtypes", set[str]) - set(TORCH)
    require(not missing, f"the suite lacks {missing}")
    return exchange(peer, TORCH)


def check_numpy(peer: Peer) -> str:
    return exchange(peer, numpy_spellings([*COMMON, "S3", "U3"]))


def numbers(dtype: str) -> Sample:
    """The extremes of a type, and a number between them."""
    library, kind = (torch, getattr(torch, dtype)) if dtype in TORCH else (np, np.dtype(dtype))
    info, middle = (library.finfo(kind), -1.5) if "f" in dtype else (library.iinfo(kind), 100)
    return Sample("numbers", dtype, library.asarray([info.min, middle, info.max], dtype=kind))


def check_numbers(peer: Peer) -> str:
    dtypes = [*REALS, "bfloat16", *numpy_spellings(REALS)]
    for sample in map(numbers, dtypes):
        both_ways(peer, sample, same_bytes=True)
        refuses_damage(peer, sample)
    return f"the extremes of {len(dtypes)} dtypes; both ends noticed a flipped bit in each"
