import jax
import pytest


@pytest.fixture(scope="module")
def broadcasting():
    """Arrays of different ranks broadcast, as they do for a user."""
    with jax.numpy_rank_promotion("allow"):
        yield
