"""Find Hadoop and Java, and build our classes against them, once."""

import glob
import hashlib
import os
import shutil
import subprocess
import tempfile
import zipfile
from pathlib import Path

from anabranch.base.errors import EngineError
from anabranch.base.system.home import user_folder

_SOURCES = Path(__file__).with_name("java")


def java(tool: str) -> str:
    home = os.environ.get("JAVA_HOME")
    if found := shutil.which(tool, path=home and os.path.join(home, "bin")):
        return found
    raise EngineError(
        f"The mapreduce engine needs `{tool}`, which is not in {home or 'the PATH'}.\n"
        "Install a JDK, and set JAVA_HOME."
    )


def classpath() -> list[str]:
    """Give Hadoop's classpath, as `hadoop classpath` does."""
    home = os.environ.get("HADOOP_HOME")
    text = os.environ.get("HADOOP_CLASSPATH", "")
    if command := shutil.which("hadoop", path=home and os.path.join(home, "bin")):
        done = subprocess.run([command, "classpath"], capture_output=True, text=True, check=False)
        if done.returncode:
            raise EngineError(f"`{command} classpath` failed: {done.stderr.strip()[-1000:]}")
        text = done.stdout.strip().rpartition("\n")[2]
    elif home or not text:
        problem = (
            f"HADOOP_HOME is {home}, which has no bin/hadoop." if home else "Hadoop was not found."
        )
        raise EngineError(
            f"{problem}\nSet HADOOP_HOME to its installation, or HADOOP_CLASSPATH to its jars."
        )
    entries = [os.environ.get("HADOOP_CONF_DIR", ""), *text.split(os.pathsep)]
    return [
        os.path.abspath(path)
        for entry in filter(None, entries)
        for path in (sorted(glob.glob(f"{entry}.jar")) if entry.endswith("*") else [entry])
    ]


def our_jar(hadoop: list[str]) -> str:
    sources = sorted(_SOURCES.glob("*.java"))
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + repr(hadoop).encode())
    jar = Path(user_folder(), "hadoop", f"anabranch-{digest.hexdigest()[:16]}.jar")
    if not jar.exists():
        jar.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=jar.parent) as work:
            options = ["-nowarn", "-proc:none", "--release", "8", "-d", work]
            command = [java("javac"), *options, *map(str, sources)]
            environment = os.environ | {"CLASSPATH": os.pathsep.join(hadoop)}
            done = subprocess.run(command, env=environment, capture_output=True, check=False)
            if done.returncode:
                raise EngineError(
                    "Our classes do not compile against this Hadoop. It must be version 3, with "
                    f"its MapReduce jars.\n{done.stderr.decode(errors='replace')[:600]}"
                )
            with zipfile.ZipFile(draft := Path(work, "jar"), "w") as archive:
                for file in Path(work, "anabranch").iterdir():
                    archive.write(file, file.relative_to(work))
            draft.replace(jar)
    return str(jar)
