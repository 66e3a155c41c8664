import os
from pathlib import Path

import pytest

# Set before JAX is imported, and inherited by the processes that tests start.
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4", HF_HUB_DISABLE_TELEMETRY="1")


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets (GSM8K, MATH, ...) named by RLJAX_TEST_DATA."""
    folder = os.environ.get("RLJAX_TEST_DATA")
    if not folder:
        pytest.skip("RLJAX_TEST_DATA does not name a folder of public data sets")
    return Path(folder)
