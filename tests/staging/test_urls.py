"""http and S3 sources, on servers that the tests run on loopback."""

import base64
import hashlib
import http.server
import io
import json
import logging
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from staging.simulated import noise, records, snapshot

from rankwise.staging.plan import Dataset

BODY = noise(3_000_000)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_error(403) if self.server.refuses_head else self.answer()

    def do_GET(self):
        site = self.server
        site.gets.append(self.headers["Range"])
        if site.errors:
            return self.send_error(site.errors.pop())
        body = self.answer()
        if site.cuts:
            body = body[: site.cuts.pop(0)]
            site.body = site.next_body or site.body
        site.served += len(body)
        return self.wfile.write(body)

    def answer(self):
        site = self.server
        if "absent" in self.path or self.headers["Authorization"] != site.login:
            self.send_error(404 if "absent" in self.path else 401)
            return b""
        start = int(self.headers["Range"][6:-1]) if self.headers["Range"] and site.ranges else 0
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(site.body) - 1}/{len(site.body)}")
        if site.describes:
            self.send_header(
                "Content-Length", "0" if site.head_is_empty and self.command == "HEAD" else str(len(site.body) - start)
            )
            self.send_header("ETag", hashlib.md5(site.body).hexdigest())
        self.end_headers()
        return site.body[start:]

    def log_message(self, *_):
        pass


class Site(http.server.ThreadingHTTPServer):
    body, next_body, login, served = BODY, None, None, 0
    ranges, describes, refuses_head, head_is_empty = True, True, False, False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.gets, self.errors, self.cuts = [], [], []
        self.url = f"http://127.0.0.1:{self.server_port}/my%20set.bin"

    def handle_error(self, *_):
        """A client may hang up."""


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def site():
    with Site() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def contents(results):
    """What the nodes hold, which must be the same on each."""
    first, *others = (snapshot(staged.paths["data"]) for staged in results.values())
    assert all(other == first for other in others)
    return {name: content for name, (_, content) in first.items()}


def test_racing_jobs_download_once_between_them(nodes, site):
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(lambda _: nodes.stage(site.url), range(4)):
            assert contents(results) == {"my set.bin": BODY}
    assert site.gets == [None]


def test_a_file_that_changed_on_the_server_is_downloaded_again(nodes, site):
    nodes.stage(site.url)
    site.body = BODY[::-1]
    assert contents(nodes.stage(site.url)) == {"my set.bin": BODY[::-1]}


def test_a_cached_url_with_a_checksum_needs_no_network_even_for_a_new_node(nodes, site):
    checksum = f"sha256:{hashlib.sha256(BODY).hexdigest()}"
    nodes.stage(site.url, "n2", checksum=checksum)
    site.login = "now closed to all"
    results = nodes.stage(site.url, checksum=checksum)
    assert contents(results) == {"my set.bin": BODY}

    site.login = None
    for staged in results.values():
        (staged.paths["data"] / "my set.bin").unlink()
    assert contents(nodes.stage(site.url, checksum=checksum)) == {"my set.bin": BODY}


def test_a_broken_download_is_retried_and_resumed(nodes, site):
    site.errors, site.cuts = [503, 429], [500_000] * 5
    assert contents(nodes.stage(site.url)) == {"my set.bin": BODY}
    assert site.gets[-1] == "bytes=2500000-"
    assert site.served == len(BODY)


def test_a_server_without_ranges_is_read_again_from_the_top(nodes, site):
    site.ranges, site.cuts = False, [1_500_000]
    assert contents(nodes.stage(site.url)) == {"my set.bin": BODY}


def test_a_download_that_stays_truncated_fails_with_the_numbers(nodes, site):
    site.cuts = [1_500_000] + [0] * 10
    error = nodes.fails(site.url)
    assert (error.hosts, "truncated at 1,500,000 of 3,000,000 bytes" in str(error)) == (["n1"], True)


def test_two_versions_are_never_spliced(nodes, site):
    site.cuts, site.next_body = [1_500_000], BODY[::-1]
    assert "changed on the server" in str(nodes.fails(site.url))


def test_a_file_that_changes_within_one_response_fails(nodes, site):
    site.cuts, site.next_body = [len(BODY)], BODY[::-1]
    assert "changed during the copy" in str(nodes.fails(site.url))


@pytest.mark.parametrize("body", [BODY, b""], ids=["full", "empty"])
def test_a_length_of_zero_from_head_is_not_believed(nodes, site, body):
    site.head_is_empty, site.body = True, body
    assert contents(nodes.stage(site.url)) == {"my set.bin": body}


def test_a_server_that_says_nothing_of_the_file_is_never_trusted_to_be_unchanged(nodes, site):
    site.describes, site.refuses_head = False, True
    assert "checksum" in nodes.stage(site.url)["n1"].warnings[0]
    site.body = b"other"
    assert contents(nodes.stage(site.url)) == {"my set.bin": b"other"}


def test_a_zip_is_downloaded_and_extracted(nodes, site):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("a", BODY)
    site.body = buffer.getvalue()
    assert contents(nodes.stage(site.url)) == {"a": BODY}


def test_a_missing_url_is_reported_with_the_missing_paths(nodes, site, tmp_path):
    error = nodes.fails({"data": Dataset(site.url + "-absent"), "val": Dataset(f"{tmp_path}/nothing")})
    assert "-absent, on n1, n2, n3: the server answers 404" in str(error)
    assert "nothing, on n1, n2, n3: missing" in str(error)


def test_the_host_that_can_reach_a_url_downloads_it(nodes, site):
    site.login = "Basic " + base64.b64encode(b"login:pw").decode()
    results = nodes.stage(site.url.replace("//", "//{host}:pw@"), "n1 n2 login")
    assert records(results, "bytes_read") == {"n1": 0, "n2": 0, "login": len(BODY)}


def test_credentials_are_used_and_never_shown_or_stored(nodes, site):
    site.login = "Basic " + base64.b64encode(b"me:hunter/2").decode()
    url = site.url.replace("//", "//me:hunter%2F2@") + "?X-Odd-Name=opensesame"
    seen = json.dumps(nodes.stage(url, "n1")["n1"].record)
    site.login = None
    seen += str(nodes.fails(url, "n1"))
    seen += "".join(f"{path} {path.read_bytes()}" for path in nodes.cache("n1").rglob("*") if path.is_file())
    assert "401" in seen
    assert "hunter" not in seen
    assert "opensesame" not in seen


@pytest.fixture(scope="module")
def bucket():
    s3fs = pytest.importorskip("s3fs", reason="needs the s3 extra")
    moto = pytest.importorskip("moto.server", reason="needs moto[s3], flask and flask-cors for a local S3 server")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": "/dev/null",
            "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
            "no_proxy": "*",
        }.items():
            patch.setenv(name, value)
        for name in ("AWS_PROFILE", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL"):
            patch.delenv(name, raising=False)
        system = s3fs.S3FileSystem(use_listings_cache=False)
        system.call_s3("create_bucket", Bucket="sets")
        yield system
    server.stop()


def test_an_s3_object_is_read_once_and_again_when_it_changes(nodes, bucket):
    bucket.pipe("sets/one.bin", BODY)
    results = nodes.stage("s3://sets/one.bin")
    assert contents(results) == {"one.bin": BODY}
    assert sum(records(results, "bytes_read").values()) == len(BODY)
    assert set(records(nodes.stage("s3://sets/one.bin"), "how").values()) == {"cache"}
    bucket.pipe("sets/one.bin", BODY[::-1])
    assert contents(nodes.stage("s3://sets/one.bin")) == {"one.bin": BODY[::-1]}


def test_an_s3_prefix_is_a_directory_and_only_changes_are_fetched(nodes, bucket):
    files = {"large": BODY, "a b/[1]*.txt": b"1", "a b/\u00e9": b"2", "empty": b""}
    for name, data in {**files, "marked/": b""}.items():
        bucket.call_s3("put_object", Bucket="sets", Key=f"tree/{name}", Body=data)
    assert contents(nodes.stage("s3://sets/tree/")) == {**files, "a b": None, "marked": None}
    bucket.pipe("sets/tree/empty", b"full")
    results = nodes.stage("s3://sets/tree/")
    assert contents(results) == {**files, "a b": None, "marked": None, "empty": b"full"}
    assert sum(records(results, "bytes_read").values()) == 4


def test_a_missing_s3_object_is_named(nodes, bucket):
    assert "s3://sets/absent, on n1: missing" in str(nodes.fails("s3://sets/absent", "n1"))
