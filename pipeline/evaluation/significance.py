"""A paired significance test for the accuracy difference of two models on the same images."""

from scipy.special import bdtr  # the binomial CDF; scipy.stats takes much longer to import

SIGNIFICANCE_LEVEL = 0.05


def compute_sign_test_p_value(smaller_count: int, larger_count: int) -> float:
    """Return the p-value of the one-sided sign test. Doubled, it is McNemar's exact test.

    Each count is the number of images that one model classifies correctly and the other does not.
    The result is the probability of a count of at most `smaller_count` for equally good models.
    """
    return float(bdtr(smaller_count, smaller_count + larger_count, 0.5))
