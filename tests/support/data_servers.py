"""PostgreSQL and Kafka, on loopback. Each can be killed, and started again on its old data."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
from servers import (
    ROOT,
    eventually,
    fetching,
    free_ports,
    is_alive,
    listening,
    need_java,
    program,
    unavailable,
)

PASSWORD = "s3cr3t-pa55"
KAFKA = "org.apache.kafka:kafka_2.13:4.4.0"
_numbers = itertools.count()
_SET_QUOTA = """
import java.util.*;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.common.quota.*;

class SetQuota {
    public static void main(String[] given) throws Exception {
        var rates = new ArrayList<ClientQuotaAlteration.Op>();
        for (int n = 2; n < given.length; n += 2)
            rates.add(new ClientQuotaAlteration.Op(given[n], Double.valueOf(given[n + 1])));
        var client = new ClientQuotaEntity(Map.of("client-id", given[1]));
        try (var admin = Admin.create(Map.<String, Object>of("bootstrap.servers", given[0]))) {
            admin.alterClientQuotas(List.of(new ClientQuotaAlteration(client, rates))).all().get();
        }
    }
}
"""


@fetching("jars")
def maven_jars(*coordinates):
    """The folder of these artifacts and all that they need, fetched once into .cache."""
    folder = (
        ROOT
        / ".cache"
        / "jars"
        / "_".join(c.split(":", 1)[1] for c in coordinates).replace(":", "-")
    )
    if not folder.exists():
        need_java()
        needs = "".join(
            "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version>"
            "</dependency>".format(*c.split(":"))
            for c in coordinates
        )
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as work:
            Path(work, "pom.xml").write_text(
                "<project><modelVersion>4.0.0</modelVersion><groupId>t</groupId><artifactId>t"
                f"</artifactId><version>0</version><dependencies>{needs}</dependencies></project>"
            )
            goal = ["-q", "-B", "dependency:copy-dependencies", "-DoutputDirectory=jars"]
            command = [program("mvn", "maven"), *goal]
            done = subprocess.run(command, cwd=work, capture_output=True, text=True, check=False)
            if done.returncode:
                unavailable(f"Maven could not fetch {coordinates}: {done.stdout[-500:]}")
            Path(work, "jars").rename(folder)
    return folder


def _is_led(consumer, topic, partition):
    from confluent_kafka import KafkaException, TopicPartition

    with contextlib.suppress(KafkaException):
        return consumer.get_watermark_offsets(TopicPartition(topic, partition), timeout=1)


class Server:
    process = None

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="anabranch-server-"))
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *details):
        self.kill()
        shutil.rmtree(self.folder)

    def launch(self, command, **options):
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, cwd=self.folder, **options
            )

    def freeze(self):
        """Its threads run on for a moment after the signal, and could still answer a request."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)

    def wait_until(self, ready):
        eventually(lambda: self.process.poll() is not None or ready(), 90)
        assert self.process.poll() is None, (self.folder / "log").read_text()[-3000:]

    def kill(self):
        if self.process is not None and self.process.poll() is None:
            self.process.send_signal(signal.SIGSTOP)  # so that it starts no more children
            family = psutil.Process(self.process.pid).children(recursive=True)
            for member in [self.process, *family]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            self.process.wait()
            eventually(lambda: not any(map(is_alive, family)))

    @contextlib.contextmanager
    def down(self):
        self.kill()
        try:
            yield
        finally:
            self.start()


class Postgres(Server):
    def __init__(self, host="127.0.0.1", **settings):
        self.host, self.settings = host, settings

    def prepare(self):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        self.bin = (debian[-1] if debian else program("initdb", "postgresql")).resolve().parent
        (self.port,) = free_ports(1)
        self.url = f"postgresql://tester:{PASSWORD}@{self.host}:{self.port}/postgres"
        self.user = {} if os.geteuid() else {"user": "nobody"}  # it refuses to run as root
        if self.user:
            shutil.chown(self.folder, "nobody")
        (self.folder / "password").write_text(PASSWORD)
        options = ["-U", "tester", "--pwfile=password", "-A", "md5", "-E", "UTF8", "--no-locale"]
        self.launch([self.bin / "initdb", "--no-sync", *options, "data"], **self.user)
        assert self.process.wait() == 0, (self.folder / "log").read_text()
        with open(self.folder / "data/pg_hba.conf", "a") as rules:
            rules.write("host all all samenet md5\n")

    def start(self):
        options = ["-h", self.host, "-p", self.port, "-k", ""]
        options += [f"--{name}={value}" for name, value in self.settings.items()]
        self.launch([self.bin / "postgres", "-D", "data", *options], **self.user)
        self.wait_until(self._answers)

    def restart(self):
        """Shut down as `pg_ctl stop` does, which waits for the readers of replication slots."""
        self.process.send_signal(signal.SIGINT)
        self.process.wait(120)
        self.start()

    def connect(self, **options):
        import psycopg

        return psycopg.connect(self.url, **options)

    def run(self, statement, values=None):
        with self.connect(autocommit=True) as connection:
            cursor = connection.execute(statement, values)
            return cursor.fetchall() if cursor.description else None

    def processes(self):
        return [(server := psutil.Process(self.process.pid)), *server.children()]

    def table(self, columns):
        self.run(f"CREATE TABLE {(name := f't{next(_numbers)}')} ({columns})")
        return name

    def _answers(self):
        import psycopg

        with contextlib.suppress(psycopg.OperationalError):
            return self.run("SELECT 1")


class Kafka(Server):
    """One broker. `secure` is the client's settings for its second port, with TLS and SASL.

    `oauth` is the same with OAUTHBEARER, where any unsigned token is taken until it expires.
    """

    def prepare(self):
        jars = maven_jars(KAFKA)
        java = shutil.which("java") or Path(os.environ["JAVA_HOME"], "bin", "java")
        self.java = [java, "-Xmx1g", "-XX:+UseSerialGC", "-Xshare:auto", "-cp", f"{jars}/*"]
        self.port, secure, controller = free_ports(3)
        self.brokers = f"127.0.0.1:{self.port}"
        names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
        request = [
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            "-keyout",
            "key",
            "-out",
            "cert",
        ]
        self.launch([program("openssl", "openssl"), *request, *names])
        assert self.process.wait() == 0
        pem = "".join((self.folder / name).read_text() for name in ("key", "cert"))
        (self.folder / "both").write_text(pem)
        self.secure = {
            "bootstrap.servers": f"127.0.0.1:{secure}",
            "security.protocol": "SASL_SSL",
            "ssl.ca.location": str(self.folder / "cert"),
            "sasl.mechanism": "PLAIN",
            "sasl.username": "tester",
            "sasl.password": PASSWORD,
        }
        self.oauth = {n: v for n, v in self.secure.items() if not n.startswith("sasl.")}
        self.oauth["sasl.mechanism"] = "OAUTHBEARER"
        bearer = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required"
        clients = f"PLAINTEXT://{self.brokers},SASL_SSL://127.0.0.1:{secure}"
        login = "org.apache.kafka.common.security.plain.PlainLoginModule"
        user = f'required user_tester="{PASSWORD}"'
        protocols = "PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT"
        settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@127.0.0.1:{controller}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"{clients},CONTROLLER://127.0.0.1:{controller}",
            "advertised.listeners": clients,
            "listener.security.protocol.map": protocols,
            "sasl.enabled.mechanisms": "PLAIN,OAUTHBEARER",
            "listener.name.sasl_ssl.oauthbearer.sasl.jaas.config": (
                f'{bearer} unsecuredLoginStringClaim_sub="broker";'
            ),
            "connections.max.reauth.ms": 3_600_000,  # so a connection ends with its token
            "listener.name.sasl_ssl.plain.sasl.jaas.config": f"{login} {user};",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": "both",
            "log.dirs": "data",
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "transaction.abort.timed.out.transaction.cleanup.interval.ms": 500,
            "quota.window.num": 3,
            "group.initial.rebalance.delay.ms": 0,
            "broker.heartbeat.interval.ms": 500,
            "broker.session.timeout.ms": 3000,
        }
        (self.folder / "settings").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
        options = ["format", "-t", "QW5hYnJhbmNoVGVzdHMwMQ", "-c", "settings"]
        self.launch([*self.java, "kafka.tools.StorageTool", *options])
        assert self.process.wait() == 0, (self.folder / "log").read_text()

    def start(self):
        self.launch([*self.java, "kafka.Kafka", "settings"])
        self.wait_until(lambda: listening(self.port))
        self.client("Producer").list_topics(timeout=60)

    def client(self, kind, **settings):
        import confluent_kafka.admin

        config = {"bootstrap.servers": self.brokers, "log_level": 0}
        module = confluent_kafka.admin if kind == "AdminClient" else confluent_kafka
        return getattr(module, kind)(config | {k.replace("_", "."): v for k, v in settings.items()})

    def topic(self, partitions=1, name=None, **settings):
        from confluent_kafka.admin import NewTopic

        admin, name = self.client("AdminClient"), name or f"topic-{next(_numbers)}"
        config = {n.replace("_", "."): str(value) for n, value in settings.items()}
        admin.create_topics([NewTopic(name, partitions, 1, config=config)])[name].result()
        with contextlib.closing(self.client("Consumer", group_id="tests")) as consumer:
            for number in range(partitions):
                eventually(lambda n=number: _is_led(consumer, name, n), 30)
        return name

    def quota(self, client_id, **rates):
        """Set the quotas of a client.id. Only the Java client can."""
        source = self.folder / "SetQuota.java"
        source.write_text(_SET_QUOTA)
        pairs = [str(part) for pair in rates.items() for part in pair]
        command = [*self.java, source, self.brokers, client_id, *pairs]
        subprocess.run(command, check=True, capture_output=True, timeout=120)

    def put(self, topic, values, partition=None, producer=None):
        """Values that are not bytes or None go as JSON. `partition` may be a function of them."""
        producer = self.client("Producer") if producer is None else producer
        for value in values:
            data = value if value is None or isinstance(value, bytes) else json.dumps(value)
            where = partition(value) if callable(partition) else partition or 0
            while len(producer) > 90_000:
                producer.poll(0.01)
            producer.produce(topic, data, partition=where)
        assert producer.flush(60) == 0

    def messages(self, topic):
        """What a `read_committed` reader sees."""
        from confluent_kafka import OFFSET_BEGINNING, TopicPartition

        options = {"isolation_level": "read_committed", "enable_partition_eof": True}
        consumer = self.client("Consumer", group_id="tests", fetch_wait_max_ms=10, **options)
        with contextlib.closing(consumer):
            left = set(consumer.list_topics(topic).topics[topic].partitions)
            consumer.assign([TopicPartition(topic, n, OFFSET_BEGINNING) for n in left])
            found = []
            while left:
                for message in consumer.consume(10_000, 0.02):
                    if message.error():
                        left.discard(message.partition())
                    else:
                        found.append(message)
        return found

    def values(self, topic):
        return [json.loads(message.value()) for message in self.messages(topic)]
