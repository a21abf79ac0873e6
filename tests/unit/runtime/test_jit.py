from fedmdd_common.runtime.jit import jit_compile


def test_jit_compile_works_without_cache_directory():
    namespace = {}
    exec("def double_value(x): return 2 * x", namespace)  # numba cannot cache code without a source file
    double_value = jit_compile()(namespace["double_value"])
    assert double_value(4) == 8
    assert double_value.signatures
