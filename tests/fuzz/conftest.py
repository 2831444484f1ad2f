"""A short seeded run by default. FUZZ_SCALE=30 makes it that much longer, with new random cases."""

import os

import hypothesis
import pytest

SCALE = int(os.environ.get("FUZZ_SCALE", 1))


@pytest.fixture(scope="session")
def fuzz():
    """Runs a check on examples from strategies, which may depend on fixtures."""

    def run(check, num_examples, *strategies):
        settings = hypothesis.settings(
            max_examples=num_examples * SCALE,
            derandomize=SCALE == 1,
            phases=[hypothesis.Phase.generate],  # Shrinking would ask a server that may have been harmed.
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        settings(hypothesis.given(*strategies)(check))()

    return run
