"""The stiffness operator of spectral elements in float64, as six einsums."""

import numpy as np
from numpy.polynomial import Legendre

import gemmgen

ELEMENTS, POINTS = 2000, 8

# Gauss-Lobatto nodes and weights, and the matrix that differentiates on them.
legendre = Legendre.basis(POINTS - 1)
nodes = np.concatenate([[-1], legendre.deriv().roots(), [1]])
weights = 2 / (POINTS * (POINTS - 1) * legendre(nodes) ** 2)
derivative = np.outer(legendre(nodes), 1 / legendre(nodes)) / (
    nodes[:, None] - nodes + np.eye(POINTS)
)
np.fill_diagonal(derivative, 0)
np.fill_diagonal(derivative, -derivative.sum(axis=1))
mass = np.einsum("i,j,k->ijk", weights, weights, weights)


def stiffness(u):
    """The sum over the three directions of Dᵀ W D u, with W applied in the first's epilogue."""
    result = np.zeros_like(u)
    for along in ("il,eljk->eijk", "jl,eilk->eijk", "kl,eijl->eijk"):
        weighted = gemmgen.einsum(along, derivative, u, epilogue=np.multiply, extras=(mass,))
        gemmgen.einsum(along, derivative.T, weighted, c=result, out=result)
    return result


# For u = s x²y + z on a cube, the integral of |grad u|² is 232 s² / 45 + 8.
x, y, z = np.meshgrid(nodes, nodes, nodes, indexing="ij")
scales = np.linspace(0, 1, ELEMENTS)
u = scales[:, None, None, None] * x**2 * y + z
energies = (u * stiffness(u)).sum(axis=(1, 2, 3))
np.testing.assert_allclose(energies, 232 / 45 * scales**2 + 8, rtol=1e-12)
print(f"{ELEMENTS} elements of {POINTS}³ points have the exact energy")
