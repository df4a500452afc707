import numpy as np

from mmserve.kernels import portable_math


def test_cos_and_sin_have_the_precision_of_float64():
    rng = np.random.default_rng(0)
    angles = np.hstack([np.arange(9) * np.pi / 4, *(rng.uniform(0, top, 5000) for top in (7, 1e8))])
    cos, sin = portable_math.cos_sin(angles)
    assert np.abs(cos - np.cos(angles)).max() < 5e-16
    assert np.abs(sin - np.sin(angles)).max() < 5e-16


def test_so_have_powers():
    exponents = np.linspace(-1, 1, 41)
    np.testing.assert_allclose(portable_math.powers(5e6, exponents), 5e6**exponents, rtol=5e-16)
