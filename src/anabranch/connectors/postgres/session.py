"""A connection that runs one transaction after another, directly or through a pooler."""

from anabranch.base.system.postgres import PostgresServer, is_pooled, library


class Session:
    """With `prepare`, it prepares statements where they will last, which is not behind a pooler."""

    def __init__(self, server: PostgresServer, *, prepare: bool = False) -> None:
        self._server, self._prepare = server, prepare
        self._connect()

    def begin(self, mode: str, *statements: str) -> None:
        """The server may have closed an idle connection, so this tries a new one before failing."""
        try:
            self._server.begin(self.connection, mode, *statements)
        except library().Error:
            if not self.connection.closed:
                raise
            self._connect()
            self._server.begin(self.connection, mode, *statements)

    def close(self) -> None:
        self.connection.close()

    def _connect(self) -> None:
        self.connection = self._server.connect(autocommit=True)
        if not self._prepare or is_pooled(self.connection):
            self.connection.prepare_threshold = None
