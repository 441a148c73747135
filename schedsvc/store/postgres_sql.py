"""The tables of a PostgreSQL store, and the statements on them."""

from collections.abc import Iterable

from schedsvc.store import history
from schedsvc.store.postgres_lease import FENCE

HAS_TABLES = "SELECT to_regclass('schedsvc_cells') IS NOT NULL"

# The lock lets replicas start together. Records are stored as they come: compressing one
# would take longer than writing it.
CREATE_TABLES = """
SELECT pg_advisory_xact_lock(hashtext('schedsvc_cells'));
CREATE TABLE IF NOT EXISTS schedsvc_cells (
    cell text PRIMARY KEY,
    format integer NOT NULL,
    epoch text NOT NULL,
    revision bigint NOT NULL DEFAULT 0,
    log_start bigint NOT NULL DEFAULT 0,
    snapshot bigint NOT NULL DEFAULT 0,
    snapshot_revision bigint NOT NULL DEFAULT 0,
    snapshot_chunks integer NOT NULL DEFAULT 0,
    draft bigint NOT NULL DEFAULT 0
);
CREATE TABLE IF NOT EXISTS schedsvc_leases (
    cell text PRIMARY KEY,
    term bigint NOT NULL DEFAULT 0,
    owner text NOT NULL DEFAULT '',
    address text NOT NULL DEFAULT '',
    expires timestamptz NOT NULL DEFAULT '-infinity',
    UNIQUE (cell, term)
);
DO $$ BEGIN IF to_regclass('schedsvc_log') IS NULL THEN
    CREATE TABLE schedsvc_log (
        cell text,
        last bigint,
        first bigint NOT NULL CHECK (first <= last),
        checksum bigint NOT NULL,
        data bytea NOT NULL,
        PRIMARY KEY (cell, last)
    );
    CREATE TABLE schedsvc_chunks (
        cell text,
        snapshot bigint,
        number integer,
        checksum bigint NOT NULL,
        data bytea NOT NULL,
        PRIMARY KEY (cell, snapshot, number)
    );
    ALTER TABLE schedsvc_log ALTER data SET STORAGE EXTERNAL;
    ALTER TABLE schedsvc_chunks ALTER data SET STORAGE EXTERNAL;
END IF; END $$
"""

# What format 2 adds. Older releases overlook these tables, and making them locks none of theirs,
# so a standby does it while an older leader serves.
HAS_ADDED_TABLES = """
SELECT every(to_regclass(name) IS NOT NULL)
FROM unnest(ARRAY['schedsvc_log_parts', 'schedsvc_origins', 'schedsvc_usage']) AS name
"""
ADD_TABLES = """
SELECT pg_advisory_xact_lock(hashtext('schedsvc_cells'));
CREATE TABLE IF NOT EXISTS schedsvc_origins (
    cell text PRIMARY KEY,
    origin text NOT NULL,
    leader text NOT NULL,
    written_by bigint NOT NULL,
    synchronous boolean NOT NULL
);
DO $$ BEGIN IF to_regclass('schedsvc_log_parts') IS NULL THEN
    CREATE TABLE schedsvc_log_parts (
        cell text,
        last bigint,
        number integer,
        data bytea NOT NULL,
        PRIMARY KEY (cell, last, number)
    );
    ALTER TABLE schedsvc_log_parts ALTER data SET STORAGE EXTERNAL;
END IF; END $$;
""" + history.create_tables("bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY")

CREATE_CELL = """
WITH created AS (
    INSERT INTO schedsvc_cells (cell, format, epoch) VALUES (%(cell)s, %(format)s, %(epoch)s)
    ON CONFLICT DO NOTHING RETURNING cell
)
INSERT INTO schedsvc_leases (cell) SELECT cell FROM created
"""

FORMAT_OF_CELL = "SELECT format FROM schedsvc_cells WHERE cell = %(cell)s"

HEAD = """
SELECT snapshot, (SELECT checksum FROM schedsvc_log WHERE cell = %(cell)s AND last = revision),
    format, epoch, revision, snapshot_revision, snapshot_chunks, log_start
FROM schedsvc_cells WHERE cell = %(cell)s
"""

CHUNK_AFTER = """
SELECT number, checksum, data FROM schedsvc_chunks
WHERE cell = %(cell)s AND snapshot = %(snapshot)s AND number > %(after)s ORDER BY number LIMIT 1
"""

# A page ends after 500 records or 4 MB. Taking a value's length does not read the value.
RECORDS_AFTER = """
SELECT first, last, checksum, data FROM (
    SELECT *, sum(length(data)) OVER (ORDER BY last) - length(data) AS bytes_before
    FROM schedsvc_log WHERE cell = %(cell)s AND last > %(after)s ORDER BY last LIMIT 500
) AS page WHERE bytes_before < 4000000 ORDER BY last
"""

PART = """
SELECT data FROM schedsvc_log_parts
WHERE cell = %(cell)s AND last = %(last)s AND number = %(number)s
"""

HOLDS_LEASE = f"SELECT {FENCE}"

# Marks the format, and clears away the parts of a record whose row was never written.
BEGIN_TERM = f"""
WITH marked AS (
    UPDATE schedsvc_cells SET format = %(format)s
    WHERE cell = %(cell)s AND format < %(format)s AND {FENCE}
)
DELETE FROM schedsvc_log_parts WHERE {FENCE} AND cell = %(cell)s
AND last > (SELECT revision FROM schedsvc_cells WHERE cell = %(cell)s)
"""

# A record's parts go first, each in a commit of its own. Its row then makes them count.
_ADD_PART = """
INSERT INTO schedsvc_log_parts (cell, last, number, data)
SELECT %(cell)s, %(last)s, %(number)s, %(data)s FROM schedsvc_cells
WHERE cell = %(cell)s AND revision = %(first)s - 1 AND {guard} RETURNING number
"""
ADD_PART = _ADD_PART.format(guard=FENCE)

_APPEND = """
WITH advanced AS (
    UPDATE schedsvc_cells SET revision = %(last)s
    WHERE cell = %(cell)s AND revision = %(first)s - 1 AND {guard} RETURNING cell, epoch
){history}
INSERT INTO schedsvc_log (cell, last, first, checksum, data)
SELECT cell, %(last)s, %(first)s, %(checksum)s, %(data)s FROM advanced
RETURNING (SELECT epoch FROM advanced)
"""
APPEND = _APPEND.format(guard=FENCE, history="")


def _cells(types: Iterable[str]) -> str:
    return ", ".join(f"(item ->> {number})::{kind}" for number, kind in enumerate(types))


# It follows a WITH query called "advanced", and adds nothing unless that has a row.
_ADD_HISTORY = f""", events AS (
    INSERT INTO schedsvc_events (cell, {history.EVENT_COLUMNS})
    SELECT cell, {_cells(("bigint", "integer", "bigint", "text", "text"))}
    FROM advanced, jsonb_array_elements(%(events)s::jsonb) WITH ORDINALITY AS items (item, place)
    ORDER BY place
), sums AS (
    INSERT INTO schedsvc_usage (cell, {history.USAGE_COLUMNS})
    SELECT cell, {_cells(("bigint", "bigint", "text", *["float8"] * len(history.SUMS)))}
    FROM advanced, jsonb_array_elements(%(usage)s::jsonb) AS item {history.ADD_TO_SUMS}
)"""
APPEND_WITH_HISTORY = _APPEND.format(guard=FENCE, history=_ADD_HISTORY)

# Each attempt at a snapshot has a number, and only the newest can complete. So a statement that
# was delayed on its way cannot publish chunks that a later attempt has cleared away.
BEGIN_SNAPSHOT = f"""
UPDATE schedsvc_cells SET draft = draft + 1 WHERE cell = %(cell)s AND {FENCE} RETURNING draft
"""

_ADD_CHUNK = """
INSERT INTO schedsvc_chunks (cell, snapshot, number, checksum, data)
SELECT %(cell)s, %(snapshot)s, %(number)s, %(checksum)s, %(data)s WHERE {guard} RETURNING number
"""
ADD_CHUNK = _ADD_CHUNK.format(guard=FENCE)

# The log is kept back to the snapshot before, so a standby that is a step behind need not reload.
COMPLETE_SNAPSHOT = f"""
UPDATE schedsvc_cells
SET snapshot = draft, snapshot_chunks = %(chunks)s, snapshot_revision = %(revision)s,
    log_start = snapshot_revision
WHERE cell = %(cell)s AND draft = %(snapshot)s AND {FENCE} AND (
    snapshot_revision = %(revision)s OR snapshot_revision < %(revision)s
    AND EXISTS (SELECT FROM schedsvc_log WHERE cell = %(cell)s AND last = %(revision)s)
)
RETURNING draft
"""

# In slices, since a takeover waits for the statement in progress.
DROP_SOME_CHUNKS = f"""
DELETE FROM schedsvc_chunks WHERE {FENCE} AND cell = %(cell)s AND (snapshot, number) IN (
    SELECT old.snapshot, number FROM schedsvc_chunks AS old JOIN schedsvc_cells AS head USING (cell)
    WHERE cell = %(cell)s AND old.snapshot < head.draft AND old.snapshot != head.snapshot LIMIT 16
) RETURNING number
"""
DROP_SOME_RECORDS = f"""
DELETE FROM schedsvc_log WHERE {FENCE} AND cell = %(cell)s AND last IN (
    SELECT last FROM schedsvc_log WHERE cell = %(cell)s
    AND last <= (SELECT log_start FROM schedsvc_cells WHERE cell = %(cell)s) LIMIT 1000
) RETURNING last
"""

DROP_SOME_PARTS = f"""
DELETE FROM schedsvc_log_parts WHERE {FENCE} AND cell = %(cell)s AND (last, number) IN (
    SELECT last, number FROM schedsvc_log_parts WHERE cell = %(cell)s
    AND last <= (SELECT log_start FROM schedsvc_cells WHERE cell = %(cell)s) LIMIT 4
) RETURNING last
"""

# A restore is one transaction, which keeps every server out by holding the lease's row.
RESTORE_LOCK = """
UPDATE schedsvc_leases SET term = term + 1, owner = ''
WHERE cell = %(cell)s AND expires <= clock_timestamp() RETURNING term
"""
RESTORE_BEGIN = """
WITH records AS (DELETE FROM schedsvc_log WHERE cell = %(cell)s),
    parts AS (DELETE FROM schedsvc_log_parts WHERE cell = %(cell)s),
    origin AS (DELETE FROM schedsvc_origins WHERE cell = %(cell)s),
    events AS (DELETE FROM schedsvc_events WHERE cell = %(cell)s),
    sums AS (DELETE FROM schedsvc_usage WHERE cell = %(cell)s),
    chunks AS (DELETE FROM schedsvc_chunks WHERE cell = %(cell)s)
UPDATE schedsvc_cells
SET format = %(format)s, epoch = %(epoch)s, revision = %(revision)s, log_start = %(revision)s,
    snapshot_revision = %(revision)s, snapshot = draft + 1, draft = draft + 1
WHERE cell = %(cell)s RETURNING snapshot
"""
RESTORE_CHUNK = _ADD_CHUNK.format(guard="true")
RESTORE_PART = _ADD_PART.format(guard="true")
RESTORE_RECORD = _APPEND.format(guard="true", history="")
RESTORE_HISTORY = f"WITH advanced AS (SELECT %(cell)s::text AS cell){_ADD_HISTORY} SELECT 1"
RESTORE_END = """
UPDATE schedsvc_cells SET snapshot_chunks = %(chunks)s WHERE cell = %(cell)s
RETURNING epoch, revision
"""
