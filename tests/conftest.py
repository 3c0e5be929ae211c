import os

# Idle OpenBLAS threads busy-wait by default, which takes the cores from the other test processes.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

import matplotlib
from hypothesis import settings

matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
