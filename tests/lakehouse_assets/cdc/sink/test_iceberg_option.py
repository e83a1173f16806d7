"""With `lakehouse.iceberg`, a reader of the table's folder sees each sync's rows."""

from lakehouse_assets.cdc import TableSpec
from tests.support.changes import delete, insert
from tests.support.iceberg import assert_same

OPTIONS = {"lakehouse.iceberg": True}


def test_a_sync_of_files_that_widens_the_key_and_retypes_a_column(feed, duck):
    for columns, changes in (
        ({}, [insert(1, v=5), insert(2, v=6)]),
        ({}, [insert(2**40, v=1.5), delete(2)]),
        ({"v": "STRING"}, [insert(3, v="five")]),
    ):
        feed.declare(options=OPTIONS, columns=columns)
        feed.sync(*changes)
        assert_same(duck.scan(feed.table().location), feed.table().read())


def test_a_sync_of_a_database_through_reloads(pg, duck):
    for statements in (
        """CREATE TABLE t (id numeric(9) PRIMARY KEY, v int); CREATE TABLE keyless (v int);
           ALTER TABLE keyless REPLICA IDENTITY FULL; INSERT INTO keyless VALUES (1), (1), (2);
           INSERT INTO t SELECT n, n FROM generate_series(1, 20) n""",
        "DELETE FROM t WHERE id = 1; UPDATE keyless SET v = 3 WHERE v = 2",
        "ALTER TABLE t ADD flag int DEFAULT 7",
        "ALTER TABLE t ALTER v TYPE text USING 'x' || v",
    ):
        pg(statements)
        pg.sync({name: TableSpec(options=OPTIONS) for name in ("t", "keyless")})
        for table in map(pg.catalog.table, ("ods.t", "ods.keyless")):
            assert_same(duck.scan(table.location), table.read())
