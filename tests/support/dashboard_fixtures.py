"""Fixtures for the dashboard: a server directory, its tokens and HTTP test clients."""

import pytest
from starlette.testclient import TestClient

from fedmdd_common.protocol.wire import reserve_loopback_address
from fedmdd_common.web.tokens import Tokens
from fedmdd_server.home import ServerHome
from fedmdd_server.monitoring.dashboard.app import create_app
from fedmdd_server.monitoring.monitor import Monitor


@pytest.fixture
def home(tmp_path):
    return ServerHome.create(tmp_path / "server", reserve_loopback_address())


@pytest.fixture
def tokens(home):
    return Tokens.from_directory(home.directory)


@pytest.fixture
def unauthenticated_client(home, tokens):
    with TestClient(create_app(Monitor(home.store, home), tokens), follow_redirects=False) as client:
        yield client


@pytest.fixture
def api_client(unauthenticated_client, tokens):
    """The same client as `unauthenticated_client`, with the login token as its bearer token."""
    unauthenticated_client.headers["Authorization"] = f"Bearer {tokens.login}"
    return unauthenticated_client
