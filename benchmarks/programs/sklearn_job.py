"""Reduces, clusters, regresses and classifies made-up data, and prints a digest of the results."""

import hashlib

import numpy as np
from sklearn.cluster import KMeans
from sklearn.decomposition import NMF, PCA
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.linear_model import LogisticRegression, Ridge

rng = np.random.default_rng(0)
x = rng.random((10_000, 40)) @ rng.random((40, 800)) + rng.random((10_000, 800))
y = x @ rng.standard_normal(800)
reduced = PCA(60, svd_solver="randomized", whiten=True, random_state=0).fit_transform(x)
results = [
    KMeans(32, n_init=1, max_iter=30, random_state=0).fit(reduced).cluster_centers_,
    NMF(24, init="random", solver="mu", max_iter=20, tol=0, random_state=0).fit_transform(x),
    Ridge().fit(x, y).coef_,
    LogisticRegression().fit(reduced, y > np.median(y)).coef_,
    *GaussianProcessRegressor(alpha=0.1, optimizer=None)
    .fit(reduced[:2000, :4], y[:2000])
    .predict(reduced[-1000:, :4], return_std=True),
]
print("results", hashlib.sha256(b"".join(each.tobytes() for each in results)).hexdigest())
