"""Apicurio Registry, in memory and on loopback. It has the interface of Confluent's registry."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
import urllib.request
from pathlib import Path

from data_servers import Server
from servers import ROOT, fetching, free_ports, need_java, program, unavailable

APICURIO = "io.apicurio:apicurio-registry-app:2.6.13.Final:tar.gz:all"


@fetching("jars")
def apicurio():
    folder = ROOT / ".cache" / "jars" / "apicurio"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as work:
            goal = ["-q", "-B", "dependency:copy", f"-Dartifact={APICURIO}", "-DoutputDirectory=."]
            command = [program("mvn", "maven"), *goal]
            done = subprocess.run(command, cwd=work, capture_output=True, text=True, check=False)
            if done.returncode:
                unavailable(f"Maven could not fetch {APICURIO}: {done.stdout[-500:]}")
            shutil.unpack_archive(next(Path(work).glob("*.tar.gz")), Path(work, "app"))
            Path(work, "app").rename(folder)
    return next(folder.rglob("*runner.jar"))


class Registry(Server):
    def prepare(self):
        need_java()
        self.jar, (self.port,) = apicurio(), free_ports(1)
        self.url = f"http://127.0.0.1:{self.port}/apis/ccompat/v7"

    def start(self):
        java = shutil.which("java") or Path(os.environ["JAVA_HOME"], "bin", "java")
        settings = ["-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={self.port}"]
        self.launch([java, "-Xmx512m", *settings, "-jar", self.jar])
        self.wait_until(self._answers)

    def ask(self, path, body=None, method=None):
        headers = {"Content-Type": "application/vnd.schemaregistry.v1+json"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url}/{path}", data, headers, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return json.load(answer)

    def _answers(self):
        with contextlib.suppress(OSError):
            return self.ask("subjects") is not None
