"""Where a study lives: Optuna's journal file, or a database. No password leaves this module."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import optuna
import sqlalchemy
from optuna.storages.journal import JournalFileBackend

from ..errors import InputError, StorageError, first_line, import_extra
from ..files import storing

JOURNAL = "study.journal"
_BLOCK = 1 << 16


class _Mending:
    """Stands in for the journal's own lock, which outlives a killed process. Writers already hold the folder's.

    A write that was cut off leaves half a line, and the next would corrupt the file by appending to it.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    def acquire(self) -> bool:
        with self._path.open("rb+") as file:
            end = size = file.seek(0, os.SEEK_END)
            while end:
                start = file.seek(max(0, end - (_BLOCK if end < size else 1)))
                if (newline := file.read(end - start).rfind(b"\n")) >= 0:
                    end = start + newline + 1
                    break
                end = start
            if end < size:
                file.truncate(end)
        return True

    def release(self) -> None:
        pass


class Storage:
    def __init__(self, folder: Path, url: str | None) -> None:
        self._journal, self._url = folder / JOURNAL, None
        if url is not None:
            try:
                self._url = sqlalchemy.make_url(url)
            except (sqlalchemy.exc.ArgumentError, ValueError):
                raise InputError("--storage: is not a URL such as postgresql://user:password@host/database") from None
            if "@" in f"{self._url.host}{self._url.database}":
                raise InputError("--storage: write an @ or a / in the password as %40 or %2F")
            if self._url.drivername in ("postgresql", "postgres"):
                import_extra("psycopg", "postgres")
                self._url = self._url.set(drivername="postgresql+psycopg")

    def __repr__(self) -> str:
        """The database without the user, password or options."""
        if (url := self._url) is None:
            return JOURNAL
        return f"{url.get_backend_name()}://{url.host or ''}{f':{url.port}' if url.port else ''}/{url.database or ''}"

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        if self._url is None:
            with storing(self._journal):
                yield
            return
        try:
            yield
        except (sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError, ImportError) as error:
            reason = first_line(getattr(error, "orig", None) or error.__cause__ or error)
            for secret in filter(None, (self._url.password, self._url.query.get("password"))):
                reason = reason.replace(str(secret), "***")
            raise StorageError(f"the database {self!r} failed: {reason}") from None

    def check(self) -> None:
        """Fail now, before anything is written, if the database cannot be reached."""
        if self._url is not None:
            with self.reporting_errors():
                sqlalchemy.create_engine(self._url, poolclass=sqlalchemy.NullPool).connect().close()

    def open(self) -> optuna.storages.BaseStorage:
        if self._url is None:
            backend = JournalFileBackend(str(self._journal), lock_obj=_Mending(self._journal))  # type: ignore[arg-type]
            return optuna.storages.JournalStorage(backend)
        url = self._url.render_as_string(hide_password=False)
        return optuna.storages.get_storage(optuna.storages.RDBStorage(url, engine_kwargs={"pool_pre_ping": True}))
