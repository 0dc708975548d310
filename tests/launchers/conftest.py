import pytest
from support.launching import make_venv


@pytest.fixture(scope="session")
def python(tmp_path_factory):
    return make_venv(tmp_path_factory.mktemp("app") / "venv")


@pytest.fixture(autouse=True)
def bare_surroundings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
