"""A client of the metrics and health server."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

from prometheus_client.parser import text_string_to_metric_families


class Endpoint:
    def __init__(self, port):
        self.port = port

    def get(self, path, method="GET", **headers):
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method, path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def get_health(self):
        """The statuses of /health and /alive, and what the first says of each process."""
        with ThreadPoolExecutor() as threads:
            (status, body), (alive, _) = threads.map(self.get, ["/health", "/alive"])
        self.processes = json.loads(body)["processes"]
        assert json.loads(body)["ok"] == (status == 200)
        return status, alive, *(each["gpu"] for each in self.processes)

    def get_metrics(self):
        status, text = self.get("/metrics")
        assert status == 200
        return {
            (sample.name.removeprefix("concordia_"), *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
        }
