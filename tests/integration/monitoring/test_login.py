import re
import stat

import pytest
from starlette.testclient import TestClient

from fedmdd_common.web import pages
from fedmdd_common.web import tokens as tokens_module
from fedmdd_common.web.auth_middleware import CSRF_HEADER
from fedmdd_common.web.tokens import Tokens
from fedmdd_server.monitoring.dashboard import actions, api, metrics, views
from fedmdd_server.monitoring.dashboard.app import create_app
from fedmdd_server.monitoring.monitor import Monitor
from fedmdd_server.store.events import SiteInvited
from support.fake_runs import add_fake_sites, add_rounds, finish_fake_run, start_fake_run


def list_routes(run):
    """Return the (method, path) of each dashboard route, with `run.id` in paths that take a run.

    The list includes the OpenAPI, login and logout routes, and one path that does not exist.
    """
    path_parameters = {"run_id": run.id, "name": "live.js", "job": "test"}
    routes = [route for module in (api, actions, metrics, views, pages) for route in module.router.routes]
    router_routes = [
        (method, route.path.format(**path_parameters)) for route in routes for method in route.methods
    ]
    return [
        ("POST", "/api/runs"),
        *router_routes,
        ("GET", "/api/openapi.json"),
        ("GET", "/login"),
        ("POST", "/logout"),
        ("GET", "/nothing"),
    ]


@pytest.fixture
def run(home):
    add_fake_sites(home, ["north"])
    run = start_fake_run(home)
    add_rounds(run, ["north"], 2)
    finish_fake_run(run)
    return run


@pytest.mark.parametrize("accept", ["text/html", "application/json"])
def test_auth_rejects_unauthenticated_requests_except_healthz(unauthenticated_client, run, accept):
    responses = {
        route: unauthenticated_client.request(*route, headers={"Accept": accept})
        for route in list_routes(run)
    }
    assert [route for route, response in responses.items() if response.status_code != 401] == [
        ("GET", "/healthz")
    ]
    assert not any(re.search(f"north|{run.id}", response.text) for response in responses.values())


def test_login_link_creates_session_until_logout(unauthenticated_client, tokens, run):
    assert unauthenticated_client.get("/login", params={"token": tokens.login[:-1] + "é"}).status_code == 401
    response = unauthenticated_client.get("/login", params={"token": tokens.login})
    assert response.headers["location"] == "/"
    assert "HttpOnly" in response.headers["set-cookie"] and tokens.login not in response.headers["set-cookie"]
    get_paths = [path for method, path in list_routes(run) if method == "GET"]
    assert {path for path in get_paths if unauthenticated_client.get(path).status_code != 200} == {
        "/healthz",  # no server is running
        "/login",
        "/nothing",
        f"/api/runs/{run.id}/files/live.js",
    }
    unauthenticated_client.post("/logout", headers={CSRF_HEADER: "1"})
    assert unauthenticated_client.get("/").status_code == 401


def test_session_validation_rejects_tampered_foreign_and_expired_cookies(tokens, monkeypatch):
    expiry_time, digest, signature = tokens.create_session_cookie("a").split(".")
    assert tokens.read_session(f"{expiry_time}.{digest}.{signature}") == "a"
    assert not tokens.read_session(f"{int(expiry_time) + 1}.{digest}.{signature}")
    assert not tokens.read_session(f"{expiry_time}.b.{signature}")
    assert not Tokens().read_session(f"{expiry_time}.{digest}.{signature}")
    monkeypatch.setattr(tokens_module, "SESSION_SECONDS", -1)
    assert not tokens.read_session(tokens.create_session_cookie("a"))


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({}, 403),
        ({"Sec-Fetch-Site": "same-site", CSRF_HEADER: "1"}, 403),
        ({"Sec-Fetch-Site": "same-origin", CSRF_HEADER: "1"}, 201),
    ],
)
def test_cookie_authenticated_post_requires_same_origin_csrf_header(
    unauthenticated_client, tokens, home, headers, expected_status
):
    unauthenticated_client.get("/login", params={"token": tokens.login})
    assert (
        unauthenticated_client.post("/api/sites?name=south", headers=headers).status_code == expected_status
    )
    assert len(home.store.list_events(SiteInvited)) == (expected_status == 201)


def test_metrics_token_authorizes_only_metrics_route(unauthenticated_client, home, run):
    unauthenticated_client.headers["Authorization"] = (
        f"Bearer {(home.directory / 'metrics-token').read_text()}"
    )
    authorized_paths = {
        path
        for method, path in list_routes(run)
        if unauthenticated_client.request(method, path).status_code != 401
    }
    assert authorized_paths == {"/healthz", "/metrics"}


def test_token_files_are_owner_only_and_persistent(home, tokens):
    assert {stat.S_IMODE(path.stat().st_mode) for path in home.directory.glob("*-token")} == {0o600}
    assert Tokens.from_directory(home.directory) == tokens


def test_session_cookie_is_secure_under_tls(home, tokens):
    client = TestClient(create_app(Monitor(home.store, home), tokens, encrypted=True), follow_redirects=False)
    assert "Secure" in client.get("/login", params={"token": tokens.login}).headers["set-cookie"]


def test_read_only_dashboard_rejects_post_routes(home, tokens):
    run = start_fake_run(home)
    client = TestClient(create_app(Monitor(home.store, home), tokens, read_only=True))
    client.headers["Authorization"] = f"Bearer {tokens.login}"
    post_paths = [path for method, path in list_routes(run) if method == "POST" and path != "/logout"]
    assert {client.post(path, params={"name": "south"}).status_code for path in post_paths} == {403}
    assert "Stop run" not in client.get("/").text
