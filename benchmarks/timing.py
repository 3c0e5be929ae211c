"""Wall-clock timers that exclude Numba's compilation."""

import time
from collections.abc import Callable

from numba.core.event import install_timer

type Task = Callable[[], object]


def measure_call[Result](task: Callable[[], Result]) -> tuple[Result, float]:
    """Return the result of ``task`` and its duration, less any time that Numba spent compiling or loading kernels."""
    compile_seconds: list[float] = []
    with install_timer("numba:compiler_lock", compile_seconds.append):
        start = time.perf_counter()
        result = task()
        seconds = time.perf_counter() - start
    return result, seconds - sum(compile_seconds)


def measure_best_seconds(task: Task, budget_seconds: float = 0.7) -> float:
    """Return the shortest duration of ``task``, over one run and as many more as start within ``budget_seconds``."""
    time.sleep(0.15)  # BLAS threads spin for a while after the previous task.
    _, best_seconds = measure_call(task)
    deadline = time.perf_counter() + budget_seconds - best_seconds
    while time.perf_counter() < deadline:
        start = time.perf_counter()
        task()
        best_seconds = min(best_seconds, time.perf_counter() - start)
    return best_seconds
