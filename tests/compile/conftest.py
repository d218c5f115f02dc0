import pytest


@pytest.fixture
def card(request):
    """One for a whole run: Mosaic assembles every kernel for the first card that it sees."""
    return request.config.option.card
