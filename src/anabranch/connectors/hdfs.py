"""hdfs:// through hdfs-native, which speaks Hadoop's protocol itself and needs no JVM."""

from typing import Any

from hdfs_native.fsspec import HdfsFileSystem


class Hdfs(HdfsFileSystem):  # type: ignore[misc]
    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        """Its own takes ? and # for the end of the path."""
        own = (
            "/" + path.split("/", 3)[3]
            if path.startswith("hdfs://") and path.count("/") > 2
            else path
        )
        return "/" if own.startswith("hdfs://") else own.rstrip("/") or "/"

    def mv(self, source: str, target: str, **options: Any) -> None:
        super().mv(source, target, overwrite=True)
