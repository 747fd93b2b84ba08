"""The product of two of SciPy's BSR arrays, in one launch that reads their blocks in place."""

import numpy as np
from scipy import sparse

import gemmgen

BLOCKS, SIDE, DENSITY = 60, 5, 0.1

random = np.random.default_rng(0)


def random_blocks():
    pattern = sparse.csr_array(random.random((BLOCKS, BLOCKS)) < DENSITY)
    blocks = random.standard_normal((pattern.nnz, SIDE, SIDE))
    return sparse.bsr_array((blocks, pattern.indices, pattern.indptr), (BLOCKS * SIDE,) * 2)


def schedule(a, b):
    """The blocks of each product, the ends of their segments, and the result's pattern.

    They depend only on the two patterns, so an iteration that keeps those needs them once.
    """
    # Each block of A meets every block in the row of B that its column names.
    meetings = np.diff(b.indptr)[a.indices]
    of_a = np.repeat(np.arange(len(a.indices)), meetings)
    of_b = np.arange(len(of_a)) + (b.indptr[a.indices] - (meetings.cumsum() - meetings))[of_a]

    rows = np.repeat(np.arange(BLOCKS), np.diff(a.indptr))
    places = rows[of_a] * BLOCKS + b.indices[of_b]
    order = np.argsort(places, kind="stable")
    filled, lengths = np.unique(places, return_counts=True)
    pattern = filled % BLOCKS, np.searchsorted(filled // BLOCKS, np.arange(BLOCKS + 1))
    return of_a[order], of_b[order], lengths.cumsum(), pattern


a, b = random_blocks(), random_blocks()
of_a, of_b, ends, pattern = schedule(a, b)
blocks = gemmgen.gemm(gemmgen.take(a.data, of_a), gemmgen.take(b.data, of_b), segments=ends)
product = sparse.bsr_array((blocks, *pattern), a.shape)

np.testing.assert_allclose(product.toarray(), (a @ b).toarray(), atol=1e-12)
print(f"{len(of_a)} products of {SIDE} x {SIDE} blocks, summed into {len(blocks)}")
