"""A loopback mock of the JSON API of Google Cloud Storage, as far as gcsfs and TensorStore use it.

Like the service, it has no directories, no append and no rename. It is also the metadata server, and has no metadata.
"""

import base64
import itertools
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import google_crc32c

BUCKET = "bucket"
PRIVATE_BUCKET = "private"  # Rejects every request, as a real bucket does without credentials.

_CLIENT_VARIABLE = re.compile(r"GOOGLE_|GCE_|GCSFS_|CLOUDSDK_|FSSPEC_|TENSORSTORE_|EPATH_|.*_PROXY$", re.IGNORECASE)
_ROUTE = re.compile(
    r"(?P<mode>/upload|/download)?/storage/v1/b/(?P<bucket>[^/]+)(?P<objects>/o)?"
    r"(?:/(?P<name>[^/]+))?(?:/rewriteTo/.*/(?P<destination>.+))?"
)


class StoredObject(NamedTuple):
    content: bytes
    generation: int


class MockGcs(ThreadingHTTPServer):
    """A server that runs while its context is entered.

    Attributes:
        objects: A `StoredObject` for each name.
        before_change: Called with "put" or "delete" and the name before each change. A status that it returns fails it.
        outage: The number of requests, of any kind, that are still to receive status 503.
        page_size: The maximum number of entries in one page of a listing.
        has_managed_key: Whether objects have a customer-managed encryption key, so that listings omit checksums.
        downloaded: The number of bytes of objects that have been served.
    """

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.mutex = threading.Lock()
        self._generations = itertools.count(1)
        self.reset_state()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Ignores the connections that killed clients drop."""

    def reset_state(self):
        """Deletes every object, and restores the default attributes."""
        self.objects = {}
        self.before_change = lambda method, name: None
        self.outage = 0
        self.page_size = 1000
        self.has_managed_key = False
        self.downloaded = 0

    def put(self, name, content):
        self.objects[name] = StoredObject(bytes(content), next(self._generations))

    def environment(self, home_directory):
        """Returns the environment of a process whose Google clients find no credentials, and contact only this."""
        inherited = {name: value for name, value in os.environ.items() if not _CLIENT_VARIABLE.match(name)}
        return inherited | {
            **dict.fromkeys(("HOME", "CLOUDSDK_CONFIG"), str(home_directory)),
            **dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), f"http://{self.address}"),
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), self.address),
            "NO_GCE_CHECK": "true",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "TENSORSTORE_GCS_HTTP_VERSION": "v1",
            # These three keep the clients from their gRPC endpoints.
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "EPATH_USE_TF": "false",
        }


class _Handler(BaseHTTPRequestHandler):
    """Each route returns a status, then bytes, a JSON value or an error's message, and then any headers."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        with self.server.mutex:
            status, content, *headers = self._route_request(url.path, dict(parse_qsl(url.query)), body)
            if isinstance(content, bytes):
                self.server.downloaded += len(content)
        if status >= 400:
            content = {"error": {"code": status, "message": content}}
        if not isinstance(content, bytes):
            content = json.dumps(content).encode()
        self.send_response(status)
        for header in (*headers, ("Content-Length", len(content))):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = _handle_request

    def _route_request(self, path, query, body):
        if self.server.outage:
            self.server.outage -= 1
            return 503, "The service is currently unavailable."
        route = _ROUTE.fullmatch(path)
        if route and route["bucket"] == PRIVATE_BUCKET:
            return 401, "Anonymous caller does not have access."
        if not route or route["bucket"] != BUCKET:
            return 404, "The specified bucket does not exist."
        if not route["objects"]:
            return 200, {"kind": "storage#bucket", "name": BUCKET}
        if route["mode"] == "/upload":
            return self._upload_object(query, body)
        if not route["name"]:
            return self._list_objects(query)

        name = unquote(route["name"])
        if name not in self.server.objects:
            return 404, "No such object."
        if route["destination"]:
            return self._copy_object(name, unquote(route["destination"]), query)
        if self.command == "DELETE":
            return self._change_object(name, None, query)
        return self._get_object(name, query)

    def _get_object(self, name, query):
        content, generation = self.server.objects[name]
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return 412, "Precondition failed."
        if int(query.get("ifGenerationNotMatch", -1)) == generation:
            return 304, b""
        if query.get("alt") != "media":
            return 200, self._get_metadata(name)

        generation_header = ("x-goog-generation", generation)
        byte_range = re.fullmatch(r"bytes=(?P<first>\d*)-(?P<last>\d*)", self.headers.get("Range", ""))
        if not byte_range:
            return 200, content, generation_header
        size = len(content)
        if byte_range["first"]:
            start = int(byte_range["first"])
            stop = min(int(byte_range["last"] or size) + 1, size)
        else:
            start = size - int(byte_range["last"])
            stop = size
        if start >= size:
            return 416, "The range is not satisfiable."
        return 206, content[start:stop], generation_header, ("Content-Range", f"bytes {start}-{stop - 1}/{size}")

    def _copy_object(self, name, destination, query):
        status, response = self._change_object(destination, self.server.objects[name].content, query)
        if status == 200:
            response = {"done": True, "resource": response}
        return status, response

    def _upload_object(self, query, body):
        if query["uploadType"] == "multipart":
            boundary = re.search(r'boundary="?([^"]+)', self.headers["Content-Type"])[1].encode()
            parts = re.split(rb"(?:^|\r?\n)--" + re.escape(boundary), body)[1:3]
            metadata, content = (re.split(rb"\r?\n\r?\n", part, maxsplit=1)[1] for part in parts)
            return self._change_object(json.loads(metadata)["name"], content, query)
        if query["uploadType"] == "resumable":  # Every object that the tests write then arrives in one request.
            name = quote(json.loads(body)["name"], safe="")
            location = f"http://{self.server.address}{urlsplit(self.path).path}?uploadType=media&name={name}"
            return 200, {}, ("Location", location)
        return self._change_object(query["name"], body, query)

    def _change_object(self, name, content, query):
        """Writes an object, or deletes it if `content` is None."""
        generation = self.server.objects.get(name, StoredObject(b"", 0)).generation
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return 412, "Precondition failed."
        if status := self.server.before_change("delete" if content is None else "put", name):
            return status, "Rejected by the test."
        if content is None:
            del self.server.objects[name]
            return 204, b""
        self.server.put(name, content)
        return 200, self._get_metadata(name)

    def _list_objects(self, query):
        prefix = query.get("prefix", "")
        entries = set()
        for name in self.server.objects:
            if not name.startswith(prefix):
                continue
            child, slash, _ = name.removeprefix(prefix).partition("/")
            if slash and query.get("delimiter"):
                entries.add((f"{prefix}{child}/", "prefixes"))
            elif query.get("startOffset", "") <= name < query.get("endOffset", "\U0010ffff"):
                entries.add((name, "items"))

        remaining = sorted(entry for entry in entries if entry[0] > query.get("pageToken", ""))
        page = remaining[: min(self.server.page_size, int(query.get("maxResults", 1000)))]
        response = {"kind": "storage#objects"}
        if len(remaining) > len(page):
            response["nextPageToken"] = page[-1][0]
        for name, key in page:  # The service omits an empty list.
            response.setdefault(key, []).append(self._get_metadata(name) if key == "items" else name)
        if self.server.has_managed_key:
            for item in response.get("items", ()):
                del item["crc32c"]
        return 200, response

    def _get_metadata(self, name):
        content, generation = self.server.objects[name]
        return {
            "kind": "storage#object",
            "bucket": BUCKET,
            "name": name,
            "size": str(len(content)),
            "generation": str(generation),
            "crc32c": base64.b64encode(google_crc32c.value(content).to_bytes(4)).decode(),
        }
