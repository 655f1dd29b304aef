"""A stand-in for an Iceberg REST catalog: the few routes that lakemill uses, over PyIceberg's SQL catalog."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from pyiceberg import exceptions
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table import CommitTableRequest

_STATUS = {
    exceptions.NoSuchTableError: 404,
    exceptions.NamespaceAlreadyExistsError: 409,
    exceptions.TableAlreadyExistsError: 409,
    exceptions.CommitFailedException: 409,
}


def _answer(catalog, method, path, body):
    match path.partition("?")[0].strip("/").split("/")[1:], body:
        case ["config"], None:
            return {"defaults": {}, "overrides": {}}
        case ["namespaces"], {"namespace": namespace}:
            catalog.create_namespace(tuple(namespace))
            return body
        case ["namespaces", namespace, "tables"], {"name": name}:
            schema, spec = Schema.model_validate(body["schema"]), PartitionSpec.model_validate(body["partition-spec"])
            table = catalog.create_table(
                (namespace, name), schema, body["location"], spec, properties=body["properties"]
            )
        case ["namespaces", namespace, "register"], {"name": name, "metadata-location": file}:
            table = catalog.register_table((namespace, name), file)
        case ["namespaces", namespace, "tables", name], _ if method == "DELETE":
            catalog.drop_table((namespace, name))
            return {}
        case ["namespaces", namespace, "tables", name], _:
            table = catalog.load_table((namespace, name))
            if body:
                request = CommitTableRequest.model_validate(body)
                table = catalog.commit_table(table, request.requirements, request.updates)
    return {"metadata-location": table.metadata_location, "metadata": json.loads(table.metadata.model_dump_json())}


@contextmanager
def rest_catalog(folder, token):
    catalog = SqlCatalog("server", uri=f"sqlite:///{folder}/rest.db")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            try:
                if self.headers.get("Authorization") != f"Bearer {token}":
                    raise PermissionError("wrong token")
                status, answer = 200, _answer(catalog, self.command, self.path, body)
            except (*_STATUS, PermissionError) as error:
                status = _STATUS.get(type(error), 403)
                answer = {"error": {"message": str(error), "type": type(error).__name__, "code": status}}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        do_POST = do_DELETE = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
