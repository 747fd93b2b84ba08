"""One step of many Kalman filters, which share a model and each have their own covariance."""

import numpy as np

import gemmgen

TRACKS, STATES, SENSORS = 5000, 6, 3

# Constant velocity in three dimensions, of which only the position is measured.
motion = np.eye(STATES) + 0.1 * np.eye(STATES, k=SENSORS)
sensing = np.eye(SENSORS, STATES)
drift, noise = 0.01 * np.eye(STATES), 0.25 * np.eye(SENSORS)


def step(mean, covariance, reading):
    """Each sum and difference is the `c` of a product, so no pass over memory is spent on it."""
    mean = gemmgen.einsum("ij,tj->ti", motion, mean)
    covariance = gemmgen.einsum("ij,tjk,lk->til", motion, covariance, motion, c=drift)

    surprise = gemmgen.einsum("ij,tj->ti", sensing, mean, c=reading, alpha=-1)
    cross = gemmgen.gemm(covariance, sensing.T)
    gain = gemmgen.gemm(cross, np.linalg.inv(gemmgen.gemm(sensing, cross, noise)))

    gemmgen.einsum("tij,tj->ti", gain, surprise, c=mean, out=mean)
    gemmgen.gemm(gain, cross.mT, covariance, out=covariance, alpha=-1)
    return mean, covariance


random = np.random.default_rng(0)
means, readings = (random.standard_normal((TRACKS, x)) for x in (STATES, SENSORS))
roots = random.standard_normal((TRACKS, STATES, STATES))
covariances = roots @ roots.mT + np.eye(STATES)
mean, covariance = step(means, covariances, readings)

# The information form reaches the same estimate another way.
prior = np.linalg.inv(motion @ covariances @ motion.T + drift)
weights = sensing.T @ np.linalg.inv(noise)
expected = np.linalg.inv(prior + weights @ sensing)
evidence = prior @ motion @ means[..., None] + weights @ readings[..., None]
np.testing.assert_allclose(covariance, expected, atol=1e-10)
np.testing.assert_allclose(mean, (expected @ evidence)[..., 0], atol=1e-10)
print(f"{TRACKS} filters of {STATES} states agree with the information form")
