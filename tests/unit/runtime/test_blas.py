import scipy.linalg  # noqa: F401  (it loads SciPy's BLAS beside NumPy's)
from threadpoolctl import threadpool_info, threadpool_limits

from fedmdd_common.runtime import blas


def get_blas_thread_counts():
    """Return the set of thread counts of the loaded BLAS libraries."""
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_blas_limit_is_restored_when_last_holder_exits(monkeypatch):
    monkeypatch.setattr(blas, "is_process_configured", lambda: False)
    first, second = blas.limit_blas_threads(), blas.limit_blas_threads()
    with threadpool_limits(2, "blas"):
        first.__enter__(), second.__enter__()
        first.__exit__(None, None, None)  # as when two threads overlap
        assert get_blas_thread_counts() == {1}
        second.__exit__(None, None, None)
        assert get_blas_thread_counts() == {2}
