import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmdd_common.models.layout import WeightLayout
from fedmdd_common.protocol import fixed_point, masking
from fedmdd_common.protocol.fixed_point import WIDE_STEP, FixedPointEncoding


@given(st.integers(1, 1000), st.floats(-0.999999, 0.999999))
def test_fixed_point_sum_does_not_overflow_below_saturation_limit(site_count, limit_fraction):
    encoding = FixedPointEncoding(2, site_count, 1, 0.5)
    vector = limit_fraction * np.array([2**62 // site_count * WIDE_STEP, 2**30 // site_count * 0.5])
    total, fault_count = encoding.decode(
        [part * part.dtype.type(site_count) for part in encoding.encode(vector)], vector_count=site_count
    )
    assert not fault_count
    assert (
        np.abs(total - site_count * vector)
        <= site_count * np.array([WIDE_STEP, 0.5]) / 2 + 1e-15 * np.abs(total)
    ).all()


@given(st.integers(2, 12), st.integers(0, 1000), st.sampled_from([1, 2**15 + 1]))
def test_masked_sum_equals_unmasked_sum(site_count, seed, size):
    rng, encoding = np.random.default_rng(seed), FixedPointEncoding(2 * size, site_count, size, 2.0**-20)
    secrets = {str(site): rng.bytes(32) for site in range(site_count)}
    public_keys = {name: masking.derive_public_key(secret) for name, secret in secrets.items()}
    vectors, total = rng.normal(size=(site_count, 2 * size)).astype(np.float32), encoding.create_zero_words()
    for (name, secret), vector in zip(secrets.items(), vectors, strict=True):
        masking.apply_masks(
            words := encoding.encode(vector),
            name,
            masking.derive_pair_keys(name, secret, public_keys, b""),
            b"",
        )
        assert (words[0] != encoding.encode(vector)[0]).all()
        fixed_point.add_words(total, encoding.parse_words(fixed_point.serialise_words(words)))
    steps = np.repeat([WIDE_STEP, 2.0**-20], size)
    np.testing.assert_array_equal(
        encoding.decode(total, vector_count=site_count)[0], np.rint(vectors / steps).sum(0) * steps
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("value", "expected_sign"), [(math.nan, 0), (math.inf, 0), (3e38, 1), (-1e12, -1)])
def test_encode_zeroes_or_saturates_invalid_values_and_counts_fault(value, expected_sign, dtype):
    encoding, vector = FixedPointEncoding(3, 4, 1), np.array([1, value, value], dtype)
    total, fault_count = encoding.decode(encoding.encode(vector), vector_count=1)
    assert (total.tolist(), fault_count) == ([1, expected_sign * 2.0**36, expected_sign * 2.0**28], 1)
    assert encoding.decode(encoding.encode(vector, report_fault=False), vector_count=1)[1] == 0


@pytest.mark.parametrize("part_index", [0, 1])
def test_decode_detects_corrupt_word_and_missing_site(part_index):
    encoding = FixedPointEncoding(6, 2, 3)
    words = encoding.encode(np.arange(6.0))
    with pytest.raises(ValueError, match="checksum"):
        encoding.decode(words, vector_count=2)
    words[part_index][1] ^= 1
    with pytest.raises(ValueError, match="checksum"):
        encoding.decode(words, vector_count=1)


def test_layout_average_ignores_sites_without_the_signal():
    layout, initial_weights = WeightLayout(np.array([[1, 1, 1], *[[0, 0, 0]] * 3])), np.ones(3, np.float32)
    site_results = [
        (np.array([2.0, 3, 5]), np.array([10, 10, 4])),
        (np.array([6.0, 7, 99]), np.array([30, 30, 0])),
    ]
    total = sum(
        layout.compute_weighted_delta(initial_weights, trained_weights, subject_counts)
        for trained_weights, subject_counts in site_results
    )
    np.testing.assert_allclose(
        layout.compute_average_weights(initial_weights, total, np.array([40, 40, 4])), [5, 6, 5]
    )


@given(st.integers(0, 1000))
def test_layout_average_pools_batch_norm_statistics(seed):
    rng = np.random.default_rng(seed)
    layout, initial_weights = WeightLayout(np.array([[0], [1], [1], [0]])), np.array([0.5, 2], np.float32)
    site_samples = [rng.normal(rng.normal(0, 5), 1, rng.integers(2, 50)) for _ in range(4)]
    total = sum(
        layout.compute_weighted_delta(
            initial_weights, np.array([samples.mean(), samples.var()]), np.array([len(samples)])
        )
        for samples in site_samples
    )
    pooled_samples = np.concatenate(site_samples)
    averaged_weights = layout.compute_average_weights(initial_weights, total, np.array([len(pooled_samples)]))
    np.testing.assert_allclose(
        averaged_weights, [pooled_samples.mean(), pooled_samples.var()], rtol=1e-5, atol=1e-5
    )
