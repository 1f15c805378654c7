import pytest
from graph_problems import field


@pytest.fixture
def signals():
    """150 rows on 12 nodes of a smooth field."""
    return field(12, 150)
