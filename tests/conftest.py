from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

import rlvr_kit  # noqa: F401 (sets its thread policy before any test loads torch)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.register_profile("fresh", deadline=None, database=None)  # pytest --hypothesis-profile=fresh
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public test data is not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("llama")` is the folder of a small random model of that architecture."""
    from tiny_models import save_tiny_model

    @cache
    def folder(architecture="llama", **options):
        return save_tiny_model(tmp_path_factory.mktemp(architecture), architecture, **options)

    return folder
