import urllib.error
import urllib.parse
import urllib.request

import pytest

from zoo.data import cache, load_data


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path_factory):
    """No test sees the user's cache or the system's data sets, or reaches any server but its own."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.chdir(home)
    monkeypatch.setenv("ZOO_DATA", str(home / "cache"))
    monkeypatch.setattr(cache, "SYSTEM_FOLDER", home / "system")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def urlopen(request):
        if urllib.parse.urlsplit(request.full_url).hostname != "127.0.0.1":
            raise urllib.error.URLError("no network in tests")
        return direct.open(request)

    monkeypatch.setattr(urllib.request, "urlopen", urlopen)


@pytest.fixture(scope="session")
def sample():
    return load_data(search=True)
