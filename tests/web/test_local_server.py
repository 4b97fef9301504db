"""The server behind every page, where it has no token. The labelling page's tests cover the token."""

import json
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

from starlette.routing import Route

from regraft import RegraftError
from regraft.web.local_server import LocalServer


def refuse(request):
    raise RegraftError("Send an image.") if request.method == "POST" else KeyError("private")


def test_it_serves_files_and_refusals_to_its_own_page_alone(tmp_path):
    def get(path, method="GET", **headers):
        with closing(HTTPConnection(urlsplit(server.url).netloc)) as connection:
            connection.request(method, path, headers=headers)
            response = connection.getresponse()
            assert "default-src 'self'" in response.headers["Content-Security-Policy"]
            return response.status, response.read().decode()

    (tmp_path / "index.html").write_text("Hello")
    (tmp_path / "secret.py").write_text("")
    with closing(LocalServer(0, has_token=False)) as server:
        server.serve([Route("/work", refuse, methods=["GET", "POST"])], tmp_path)
        assert get("/") == get("/", Host="localhost:1") == (200, "Hello")
        assert [get(path)[0] for path in ("/base.css", "/secret.py")] == [200, 404]
        assert get("/", Host="other.invalid")[0] == get("/", Origin="http://other.invalid")[0] == 403
        status, body = get("/work", "POST")
        assert (status, json.loads(body)) == (400, {"error": "Send an image."})
        status, body = get("/work")
        assert status == 500 and "private" not in body
