import pytest

import twophase as tp


@pytest.fixture
def wilms():
    return tp.datasets.wilms()


@pytest.fixture
def axes():
    from matplotlib.figure import Figure

    return Figure().subplots()
