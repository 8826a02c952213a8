import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedfrag.pool.claims import believed

ROW = st.lists(st.integers(0, 5000), min_size=4, max_size=4).filter(any)


@given(st.lists(ROW, min_size=2, max_size=12), st.integers(1, 10**9))
def test_no_claim_outweighs_the_other_sites_by_more_than_the_margin(honest, claim):
    claims = dict(enumerate([[claim] * 4, *honest]))
    found, totals = believed(claims, ()), np.sum(honest, axis=1)
    assert found[0].sum() <= max(1.25 * totals.max(), totals.sum() / 2, 4 + np.median(honest, axis=0).sum()) + 1e-6
    assert all(
        (found[site] <= row).all() and (found[site] > 0).tolist() == [n > 0 for n in row]
        for site, row in claims.items()
    )
    assert sum((found[site] != row).any() for site, row in claims.items()) <= 1 + len(claims) // 4


def test_ordinary_and_trusted_sites_are_believed_in_full():
    ordinary = {site: [size, 10] for site, size in enumerate([900, 500, 450, 400, 300, 300])}
    for claims, trusted in [(ordinary, ()), ({0: [10**6, 5], 1: [9, 9]}, [0]), ({3: [10**6, 5]}, ())]:
        assert {site: row.tolist() for site, row in believed(claims, trusted).items()} == claims


def test_several_sites_that_lie_together_gain_nothing():
    claims = {site: [300 + 10 * site, 200] for site in range(16)} | {16 + n: [10**5 * (n + 1), 10**4] for n in range(4)}
    assert max(row.sum() for row in believed(claims, ()).values()) == 650
