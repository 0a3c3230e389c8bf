"""Spark reads the tables and partitions that we write, and we read what Spark writes.

It is a Spark of its own, since the connectors for Delta and Iceberg lag behind PySpark's releases.
"""

import datetime
import json
import os
import shutil
import subprocess
from decimal import Decimal
from pathlib import Path

import pytest
from data_servers import maven_jars
from lakes import Delta, Iceberg, by_id
from live_jobs import on
from servers import SUPPORT, running

import anabranch as ab
from anabranch import engines, sinks
from anabranch.testing import Collected, Simulator

pytestmark = [pytest.mark.servers, pytest.mark.usefixtures("inline")]

JARS = (
    "org.apache.spark:spark-sql_2.13:4.1.1",
    "io.delta:delta-spark_4.1_2.13:4.4.1",
    "org.apache.iceberg:iceberg-spark-runtime-4.1_2.13:1.11.0",
    "org.xerial:sqlite-jdbc:3.46.1.3",
)
NOON = datetime.datetime(2026, 1, 2, 12, 0, 0, 123456, tzinfo=datetime.UTC)
TEXTS = ["../up", "a/b", "a=b", "%2F", "é 世界", "a b+c", None]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("spark")


@pytest.fixture(scope="module")
def spark(folder):
    """Give a function that runs SQL. The Iceberg catalog is the one of `Iceberg(folder)`."""
    Iceberg(folder).catalog.create_namespace("shop")
    settings = {
        "master": "local[1]",
        "driver.host": "127.0.0.1",
        "driver.bindAddress": "127.0.0.1",
        "ui.enabled": "false",
        "sql.shuffle.partitions": 1,
        "sql.session.timeZone": "UTC",
        "databricks.delta.snapshotPartitions": 1,
        "sql.extensions": "io.delta.sql.DeltaSparkSessionExtension,"
        "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
        "sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "sql.catalog.default": "org.apache.iceberg.spark.SparkCatalog",
        "sql.catalog.default.type": "jdbc",
        "sql.catalog.default.cache-enabled": "false",
        "sql.catalog.default.uri": f"jdbc:sqlite:{folder}/catalog.db",
        "sql.catalog.default.warehouse": f"file://{folder}/lake",
    }
    jars = maven_jars(*JARS)
    java = shutil.which("java") or Path(os.environ["JAVA_HOME"], "bin", "java")
    opened = ("java.nio", "sun.nio.ch", "java.lang.invoke", "java.util", "sun.util.calendar")
    command = [java, "-Xmx2g", *(f"--add-opens=java.base/{name}=ALL-UNNAMED" for name in opened)]
    command += [f"-Dspark.{name}={value}" for name, value in settings.items()]
    command += ["-cp", f"{jars}/*", SUPPORT / "java" / "SparkSql.java"]
    environment = {**os.environ, "SPARK_LOCAL_IP": "127.0.0.1", "LC_ALL": "C.UTF-8"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with running(command, folder / "log", cwd=folder, env=environment, **pipes) as process:

        def run(statement):
            print(" ".join(statement.split()), file=process.stdin, flush=True)
            answer = process.stdout.readline()
            assert answer.startswith("["), answer or (folder / "log").read_text()[-3000:]
            return json.loads(answer)

        yield run


def name_of(table):
    return f"delta.`{table.path}`" if isinstance(table, Delta) else f"default.{table.name}"


def without_nulls(rows):
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


@pytest.mark.parametrize("format", ["parquet", "json", "csv"])
def test_spark_reads_partitioned_files(spark, folder, format):
    given = [{"id": str(n), "p": text} for n, text in enumerate(TEXTS)]
    sink = getattr(sinks, format.replace("json", "jsonl"))(folder / format, partition_by="p")
    ab.stream(given).with_engine(engines.Live(folder / f"{format}-state", hosts=0)).write(sink)
    spark(
        f"CREATE TEMP VIEW {format}s USING {format} OPTIONS (path '{folder / format}', header true)"
    )
    assert by_id(spark(f"SELECT * FROM {format}s")) == without_nulls(given)


@pytest.mark.parametrize("kind", [Delta, Iceberg])
def test_spark_reads_our_table_and_skips_no_file_wrongly(spark, folder, kind):
    table = kind(folder, "ours")
    more = {"at": NOON, "price": Decimal("1.25"), "to": {"tags": ["a"]}, "name": "é" * 14}
    given = [{"id": n, "p": text, **more} for n, text in enumerate(TEXTS)]
    ab.stream(given[:3]).write(table.sink(partition_by="p"))
    ab.stream(given[3:]).with_engine(engines.Live(folder / kind.__name__, hosts=0)).write(
        table.sink()
    )
    condition = (
        f"at = '{NOON.isoformat()}' AND price = 1.25 AND name = '{more['name']}' AND id >= 0"
    )
    found = spark(f"SELECT id, p, to FROM {name_of(table)} WHERE {condition}")
    assert by_id(found) == without_nulls({n: row[n] for n in ("id", "p", "to")} for row in given)


def test_spark_reads_our_upserts(spark, folder):
    table = Delta(folder, "upserts")
    ab.stream([{"id": n, "n": 0} for n in range(3)]).write(table.sink(key="id"))
    changes = [{"id": 1, "n": 1, "more": True}, ab.Change("delete", "t", (2,), {"id": 2}, None)]
    ab.stream(changes).write(table.sink(key="id"))
    assert by_id(spark(f"SELECT * FROM {name_of(table)}")) == [{"id": 0, "n": 0}, changes[0]]


@pytest.mark.parametrize("kind", [Delta, Iceberg])
def test_we_read_and_follow_sparks_table_through_its_compaction(spark, folder, kind):
    table = kind(folder, "theirs")
    name, columns = name_of(table), "id int, at timestamp, inner struct<at: timestamp>, p string"
    spark(f"CREATE TABLE {name} ({columns}) USING {kind.__name__} PARTITIONED BY (p)")

    def insert(id):
        at = f"timestamp '{NOON.isoformat()}'"
        spark(f"INSERT INTO {name} VALUES ({id}, {at}, named_struct('at', {at}), 'é/a b%')")

    insert(0)
    with Simulator(0, faults=False) as cluster:
        on(cluster, table.read(follow=True)).start(found := Collected())
        cluster.advance(1)
        insert(1)
        if kind is Delta:
            spark(f"OPTIMIZE {name}")
        else:
            everything = "options => map('rewrite-all', 'true')"
            spark(f"CALL default.system.rewrite_data_files(table => '{table.name}', {everything})")
        insert(2)
        cluster.advance(3)
    expected = [{"id": n, "at": NOON, "inner": {"at": NOON}, "p": "é/a b%"} for n in range(3)]
    assert found.records == expected == by_id(table.read().to_list())
    assert len(table.files()) == 2


def create_with_five_rows(spark, table, setting):
    options = f"USING {type(table).__name__} TBLPROPERTIES ({setting})"
    spark(f"CREATE TABLE {name_of(table)} {options} AS SELECT id FROM range(5)")


def test_icebergs_position_deletes_are_applied(spark, folder):
    table, mode = Iceberg(folder, "deletes"), "'write.delete.mode' = 'merge-on-read'"
    create_with_five_rows(spark, table, mode)
    spark(f"DELETE FROM {name_of(table)} WHERE id = 2")
    assert [row["id"] for row in table.read()] == [0, 1, 3, 4] and table.read().count() == 4


@pytest.mark.parametrize(
    ("setting", "feature"),
    [
        ("'delta.enableDeletionVectors' = 'true'", "deletion vectors"),
        ("'delta.columnMapping.mode' = 'name'", "column mapping"),
    ],
)
def test_deltas_features_are_refused_by_name(spark, folder, setting, feature):
    table = Delta(folder, feature.replace(" ", "_"))
    create_with_five_rows(spark, table, setting)
    if feature == "deletion vectors":  # they are allowed, and not in use yet
        assert table.read().count() == 5
    spark(f"DELETE FROM {name_of(table)} WHERE id = 2")
    with pytest.raises(ab.ReadError, match=f"uses {feature}"):
        table.read().count()
    with pytest.raises(ab.WriteError, match=f"uses {feature}"):
        ab.stream([{"id": 9}]).write(table.sink(key="id"))
