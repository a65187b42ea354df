"""Where a study lives: Optuna's journal file, or a database. No password leaves this module."""

import json
import logging
import os
import re
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import optuna
import sqlalchemy
from optuna.storages.journal import JournalFileBackend

from ..errors import InputError, StorageError, first_line, import_extra
from ..files import storing

log = logging.getLogger(__name__)
T = TypeVar("T")
PATIENCE = 300  # seconds for which a database that has gone away is waited for
# Until a connection is made, any part of the URL may be a mistyped password. So only these words of an error are shown.
_CAUSES = re.compile(
    "password authentication failed|no password supplied|connection refused|timeout expired|failed to resolve host"
    r"|does not exist|no pg_hba.conf entry|invalid connection option|the database system is \w+ \w+|too many clients"
    r"|no such file or directory|unable to open database file|can't load plugin|no module named '\w+'",
    re.IGNORECASE,
)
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
        self.is_database = url is not None
        if url is not None:
            try:
                self._url = sqlalchemy.make_url(url)
            except (sqlalchemy.exc.ArgumentError, ValueError):
                raise InputError("--storage: is not a URL such as postgresql://user:password@host/database") from None
            after_user = url.partition("://")[2].partition(":")[2]
            if "@" in f"{self._url.host}{self._url.database}" or re.search("(@|[?&]password=).*@", after_user, re.S):
                raise InputError("--storage: write an @ or a / in the password or the options as %40 or %2F")
            if self._url.drivername in ("postgresql", "postgres"):
                import_extra("psycopg", "postgres")
                self._url = self._url.set(drivername="postgresql+psycopg")
                self._url = self._url.update_query_dict({"connect_timeout": "15", **self._url.query})

    def __repr__(self) -> str:
        """The database without the user, password or options."""
        if (url := self._url) is None:
            return JOURNAL
        return f"{url.get_backend_name()}://{url.host or ''}{f':{url.port}' if url.port else ''}/{url.database or ''}"

    def patiently(self, work: Callable[[], T], stop: threading.Event) -> T:
        """Call `work`, and again for as long as the database is away."""
        if self._url is None:
            try:
                with storing(self._journal):
                    return work()
            except (json.JSONDecodeError, UnicodeDecodeError) as error:
                raise self.damage() from error
        deadline = None
        while True:
            try:
                return work()
            except (sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError) as error:
                cause = error.__cause__ if isinstance(error, optuna.exceptions.StorageInternalError) else error
            reason = first_line(getattr(cause, "orig", None) or cause or StorageError("it refused a write"))
            for secret in filter(None, (self._url.password, self._url.query.get("password"))):
                reason = reason.replace(str(secret), "***")
            away = isinstance(cause, sqlalchemy.exc.OperationalError | sqlalchemy.exc.InterfaceError)
            if away and deadline is None:
                deadline = time.monotonic() + PATIENCE
                log.warning("the database %r failed: %s; trying again for %d seconds", self, reason, PATIENCE)
            if not away or time.monotonic() > (deadline or 0) or stop.wait(0.5):
                raise StorageError(f"the database {self!r} failed: {reason}. The same command continues the search")

    def damage(self) -> StorageError:
        if self._url is not None:
            return StorageError(f"the database {self!r} holds trials that ktg_fast did not write; choose another --out")
        place = ""
        for number, line in enumerate(self._journal.read_bytes().split(b"\n")[:-1], 1):
            try:
                json.loads(line)
            except ValueError:
                place = f" in line {number}"
                break
        mend = "delete that line and all after it, and those trials will run again" if place else "choose another --out"
        return StorageError(f"{self._journal}: is damaged{place}; restore it from a copy, or {mend}")

    def check(self) -> None:
        """Fail now, before anything is written, if the database cannot be reached."""
        if self._url is None:
            return
        try:
            sqlalchemy.create_engine(self._url, poolclass=sqlalchemy.NullPool).connect().close()
        except Exception as error:
            reason = found[0] if (found := _CAUSES.search(str(error))) else type(error).__name__
        else:
            return
        raise StorageError(
            f"--storage: cannot connect to the database: {reason}. Check the URL's host, database, user and password; "
            "an @ or & in a password is written %40 or %26"
        )

    def open(self) -> optuna.storages.BaseStorage:
        if self._url is None:
            backend = JournalFileBackend(str(self._journal), lock_obj=_Mending(self._journal))  # type: ignore[arg-type]
            try:
                return optuna.storages.JournalStorage(backend)  # which replays every line
            except (ValueError, LookupError, TypeError, AttributeError, AssertionError) as error:
                raise self.damage() from error
        url = self._url.render_as_string(hide_password=False)
        return optuna.storages.get_storage(optuna.storages.RDBStorage(url, engine_kwargs={"pool_pre_ping": True}))
