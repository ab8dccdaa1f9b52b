import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side, on models too small to gain from threads


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["ARGONNE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def private_modules(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:  # transformers copies a folder's code there, and imports it
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path_factory.mktemp("modules")))
        yield


@pytest.fixture(scope="session")
def story(tmp_path_factory):
    from tests.runs import write_text

    return write_text(tmp_path_factory.mktemp("story") / "story.txt")
