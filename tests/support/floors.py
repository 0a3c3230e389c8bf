"""Run the tests of each dependency against the lowest version that pyproject.toml allows.

    python tests/support/floors.py              # the core and every extra
    python tests/support/floors.py --light      # the core, and the extras that need no server
    python tests/support/floors.py kafka s3     # those, and these extras

Each run makes a new environment. In it, indirect dependencies are at their newest, as they are for
a user who has pinned one old library.
"""

import argparse
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import hadoop
from machines import isolated
from packaging.requirements import Requirement
from servers import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

LIGHT = ["pandas", "parquet", "web", "zstd"]
ISOLATED = ["hdfs-native", "ray"]
"""Their tests run with no route out: Hadoop listens everywhere, and an old Ray may call out."""
TOOLS = ["attrs", "avro", "duckdb", "fastapi", "psutil", "pydantic", "pytest-timeout", "sqlalchemy"]
"""What the chosen tests import, beyond the extra `testing`."""

_SHORT, _SUITE = "project/test_dependencies.py", "engines/test_conformance.py"
_TEXT, _WEB = "connectors/test_text_files.py", "web/test_web.py"
_PARQUET = "connectors/test_parquet_values.py"
_KAFKA, _POSTGRES = "connectors/test_kafka.py", "connectors/test_postgres.py"


def _in(file: str, *names: str) -> list[str]:
    return [f"{file}::test_{name}" for name in names]


def _of_engine(name: str) -> list[str]:
    return _in(
        f"{_SUITE}::Test{name}",
        "word_count_in_every_form",
        "a_class_that_cannot_be_imported_keeps_its_identity",
        "an_error_keeps_its_type_and_says_where",
        "a_collection_is_computed_once",
        "a_failed_job_stops_its_other_tasks",
    )


TESTS = {
    "cloudpickle": ["shipping/test_classes.py"],
    "cronsim": _in(
        "vats/test_async_methods.py",
        "a_cron_line_follows_its_zone_through_a_change_of_the_clocks",
        "a_bad_schedule_is_refused",
    ),
    "fsspec": _in(_TEXT, "a_file_system_in_the_clients_memory_works_from_workers"),
    "msgspec": [
        "connectors/test_json_values.py",
        "columns/test_readers.py::test_random_json_lines",
        *_in(
            "connectors/test_typed_records.py",
            "csv_text_is_parsed",
            "a_record_that_does_not_fit_names_its_field_or_is_diverted",
            "classes_of_every_kind_nest[jsonl-options0]",
            "classes_of_every_kind_nest[parquet-options2]",
        ),
    ],
    "rich": _in("engines/test_local_engine.py", "a_long_job_shows_progress_on_a_terminal[2-True]"),
    "typer": _in(_SHORT, "every_command_has_help", "a_command_takes_arguments_and_options"),
    "urllib3": ["web/test_transport.py"],
    "xxhash": ["base/test_keys.py"],
    "hypothesis": _in(f"{_SUITE}::TestInline", "random_pipelines_equal_plain_python"),
    "pytest": _in(f"{_SUITE}::TestInline", "an_error_keeps_its_type_and_says_where"),
    "pandas": _in(_PARQUET, "to_pandas_does_not_round_whole_numbers"),
    "pyarrow": [
        *_in(
            _PARQUET,
            "every_type_goes_to_arrow_and_back",
            "a_value_is_kept",
            "a_value_that_would_change_is_refused_or_diverted",
        ),
        "connectors/test_parquet_reading.py",
        *_in(
            "connectors/test_partitioned_files.py",
            "any_text_is_one_folder_and_comes_back",
            "columns_give_the_same_folders_as_rows",
            "files_end_at_about_the_size",
        ),
        "columns/test_readers.py",
        *_in("columns/test_random_functions.py", "values_types_order_and_exceptions_are_pythons"),
        *_in("columns/test_table_pipelines.py", "inline"),
    ],
    "backports.zstd": _in(_SHORT, "zstd_is_written_and_read"),
    "cryptography": _in(_WEB, "its_own_certificate_is_checked_by_the_fingerprint"),
    "uvicorn": _in(
        _WEB, "calls_results_and_errors", "a_bad_request_is_refused_and_changes_nothing"
    ),
    "confluent-kafka": _in(
        _KAFKA,
        "a_batch_job_reads_what_is_there_and_writes_it_whole",
        "a_topic_that_is_made_anew_is_noticed",
        "a_batch_that_was_taken_is_not_written_again_and_an_older_store_is_refused",
    )
    + _in(
        "connectors/test_kafka_failures.py",
        "every_client_gets_and_renews_its_token",
        "a_commit_that_times_out_is_asked_about_again",
    ),
    "fastavro": _in(
        "connectors/test_kafka_formats.py",
        "a_class_gives_the_schema_and_others_can_read_it",
        "a_record_or_a_schema_that_does_not_fit_is_refused",
    ),
    "opentelemetry-sdk": ["monitoring/test_telemetry.py"],
    "deltalake": _in("connectors/test_delta.py", "random_changes_in_batch_jobs"),
    "pyiceberg": ["connectors/test_iceberg.py"],
    "psycopg": _in(
        _POSTGRES,
        "workers_read_ranges_of_one_snapshot",
        "an_upsert_keeps_the_last_and_a_failed_batch_job_writes_nothing",
        "a_job_waits_for_the_server_and_repeats_nothing",
    )
    + _in(
        "connectors/test_change_capture.py",
        "values_are_exact_in_the_copy_in_the_log_and_in_the_sinks",
    ),
    "s3fs": _in(
        "connectors/test_s3.py",
        "files_globs_and_folders_are_read_in_blocks",
        "outputs_are_whole_and_replaced_only_when_asked",
        "wrong_credentials_are_a_clear_error_that_keeps_them_secret",
    ),
    "hdfs-native": _in(
        "engines/with_hadoop.py",
        "files_in_hdfs_need_no_job[rows.jsonl.gz]",
        "files_in_hdfs_need_no_job[jsonl/]",
    ),
    "dask": _of_engine("Dask"),
    "pyspark": _of_engine("Spark"),
    "ray": _of_engine("Ray"),
}
"""For each dependency, the tests that use it, as pytest names them from within `tests`."""

LEFT_OUT = [
    # pyarrow 19 cannot read a null in a column of fixed-size lists, whoever wrote it. It says so.
    f"{_PARQUET}::test_a_value_that_would_change_is_refused_or_diverted[[1]-FixedSizeListType",
]


def extras() -> list[str]:
    """Oracle's client has exact pins of its own, and cannot be installed beside the rest."""
    return [name for name in PROJECT["optional-dependencies"] if name not in ("all", "coherence")]


def dependencies(chosen: list[str]) -> list[str]:
    lines = [line for extra in chosen for line in PROJECT["optional-dependencies"][extra]]
    required = map(Requirement, PROJECT["dependencies"] + lines)
    return list(dict.fromkeys(r.name for r in required if not r.marker or r.marker.evaluate()))


def install(folder: str, chosen: list[str]) -> Path:
    """Give the new environment's Python."""

    def uv(*arguments: object) -> None:
        subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True)

    python = Path(folder, "bin", "python")
    uv("venv", "--python", sys.executable, folder)
    # A version with no wheel for this Python is passed over. PySpark has only source releases.
    wheels = [f"--only-binary={name}" for name in dependencies(chosen) if name != "pyspark"]
    project = f"--editable={ROOT}[{','.join(chosen)}]"
    uv("pip", "install", "--python", python, "--resolution=lowest-direct", *wheels, project)
    uv("pip", "install", "--python", python, *TOOLS)
    return python


def run_tests(python: list[object], names: list[str]) -> int:
    tests = [f"tests/{test}" for name in names for test in TESTS[name]]
    options = ["--quiet", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider"]
    options += [f"--deselect=tests/{test}" for test in LEFT_OUT]
    return subprocess.call([*python, "-m", "pytest", *options, *tests], cwd=ROOT)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("extras", nargs="*", help=", ".join(extras()))
    parser.add_argument("--light", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.extras) - set(extras()):
        parser.error(f"there is no extra {min(unknown)}")
    chosen = ["testing", *LIGHT, *(options.extras or ([] if options.light else extras()))]
    names = dependencies(chosen)
    with tempfile.TemporaryDirectory(prefix="floors-") as folder:
        python = install(folder, chosen)
        show = "import sys, importlib.metadata as m\nfor n in sys.argv[1:]: print(n, m.version(n))"
        subprocess.run([python, "-c", show, *names], check=True)
        failed = run_tests([python], [name for name in names if name not in ISOLATED])
        if "hdfs-native" in names:
            hadoop.fetch()
        if apart := [name for name in names if name in ISOLATED]:
            failed |= run_tests(isolated(python), apart)
    return failed


if __name__ == "__main__":
    sys.exit(main())
