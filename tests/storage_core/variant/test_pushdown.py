import json
import operator
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from storage_core import InvalidInput, variant
from storage_core.datafiles import parquet
from tests.support.counting import bytes_read
from tests.support.seeds import seeds

SCHEMA = "variant.shreddingSchema"
ENGINES = [
    ([], {}),
    (["id"], {"bucket": "1"}),
    (["id"], {"bucket": "1", "merge-engine": "partial-update"}),
    (
        ["id"],
        {
            "bucket": "1",
            "merge-engine": "aggregation",
            "fields.default-aggregate-function": "first_non_null_value",
        },
    ),
]


@pytest.fixture
def blocks_read(monkeypatch):
    """The number of rows in each block that is decoded, from row groups of 100."""
    sizes, read = [], parquet.read

    def counted(*arguments, **keywords):
        for position, block in read(*arguments, **keywords):
            sizes.append(block.num_rows)
            yield position, block

    monkeypatch.setattr(parquet, "read", counted)
    monkeypatch.setattr(parquet, "ROW_GROUP_ROWS", 100)
    return sizes


@pytest.mark.parametrize(("key", "options"), ENGINES)
def test_a_path_reads_only_its_leaves(catalog, key, options):
    count, names = 8000, [f"f{i}" for i in range(40)]
    numbers = np.random.default_rng(0).integers(0, 2**62, (len(names), count))
    row = pa.StructArray.from_arrays(list(numbers), names)
    data = pa.table({"id": range(count), "r": row, "v": variant.from_python(row.to_pylist())})
    options = options | {"variant.inferShreddingSchema": True}
    table = catalog.create_table("db.t", data.schema, primary_key=key, options=options)
    for _ in range(2 if key else 1):
        table.write(data)
    with bytes_read() as counts:
        found = table.read(columns=["r.f3", "v.f7::bigint"], where="v.f1 >= 0")
    assert [column.to_pylist() for column in found.columns] == numbers[[3, 7]].tolist()
    assert sum(counts.values()) < sum(table.system("files")["file_size_in_bytes"].to_pylist()) / 8


@pytest.mark.parametrize(
    "where",
    [
        *("r.n = 250", "v.n = 250", "v.n::int IN (250, 5000)", "v.n > 249.5 AND v.n < 251", "v.s = 's0250'"),
        *(
            "v.s LIKE 's0250%'",
            "variant_get(v, '$.n', 'bigint') = 250",
            "v['l'][0] = 250",
            "v.rare IS NOT NULL",
        ),
    ],
)
def test_statistics_of_leaves_skip_row_groups(catalog, blocks_read, where):
    shape = "v ROW<n BIGINT, s STRING, l ARRAY<INT>, rare INT>"
    table = catalog.create_table("db.t", "r ROW<n INT>, v VARIANT", options={SCHEMA: shape})
    docs = [{"n": None if i % 7 == 0 else i, "s": f"s{i:04}", "l": [i]} for i in range(500)]
    docs[250]["rare"] = 1
    table.write(pa.table({"r": [{"n": i} for i in range(500)], "v": list(map(json.dumps, docs))}))
    assert table.read(columns=["r.n"], where=where)[0].to_pylist() == [250]
    assert blocks_read == [100]


def test_files_that_need_merging_are_skipped_only_together(catalog, blocks_read):
    table = catalog.create_table(
        "db.t", "id INT, v VARIANT", primary_key=["id"], options={SCHEMA: "v ROW<n INT>"}
    )
    table.write(pa.table({"id": [1, 2], "v": ['{"n": 1}', '{"n": 2}']}))
    table.write(pa.table({"id": [1], "v": ['{"n": 10}']}))
    assert (table.count(where="v.n = 50"), blocks_read) == (0, [])
    assert table.count(where="v.n = 1") == 0
    assert table.count(where="v.n = 10") == 1


@pytest.mark.parametrize("seed", seeds(4))
def test_filters_are_right_whatever_a_field_holds(catalog, blocks_read, monkeypatch, seed):
    monkeypatch.setattr(parquet, "ROW_GROUP_ROWS", 4)
    rng = random.Random(seed)
    key, options = ENGINES[seed % len(ENGINES)]
    table = catalog.create_table(
        "db.t", "id INT, v VARIANT, r ROW<n DOUBLE>", primary_key=key, options=options
    )
    odd = ["null", '"abc"', "[]", "7.5", "3e0", "300", "-40000", "0.125"]
    model = {}
    for step in range(3):
        leaf = rng.choice(["TINYINT", "BIGINT", "DECIMAL(9, 1)", "DOUBLE", "STRING", "ROW<x INT>", "VARIANT"])
        table.alter(options={SCHEMA: f"v ROW<{rng.choice('nnnm')} {leaf}>"})
        ids = sorted(rng.sample(range(30), 20)) if key else range(20 * step, 20 * step + 20)
        batch = {i: rng.choice([*odd, None]) if rng.random() < 0.15 else str(i // 3) for i in ids}
        numbers = {i: None if text in (None, *odd[:3]) else float(text) for i, text in batch.items()}
        docs = [text and f'{{"n": {text}}}' for text in batch.values()]
        members = [text and {"n": numbers[i]} for i, text in batch.items()]
        table.write(
            pa.table({"id": list(batch), "v": docs, "r": pa.array(members, table.schema.field("r").type)})
        )
        for i, text in batch.items():
            first_stays = options.get("merge-engine") == "aggregation" and model.get(i, (None,))[0]
            if not first_stays and (text or not options.get("merge-engine") or i not in model):
                model[i] = (text, numbers[i])
    for name, test in (("=", operator.eq), ("!=", operator.ne), ("<", operator.lt), (">=", operator.ge)):
        value = rng.choice([3, 7, 7.5, 0, 15, 300])
        expected = sorted(i for i, (_, number) in model.items() if number is not None and test(number, value))
        for path in ("v.n", "r.n"):
            assert (
                sorted(table.read(columns=["id"], where=f"{path} {name} {value}")[0].to_pylist()) == expected
            )
    assert table.count(where="v.n IS NULL") == sum(text is None for text, _ in model.values())
    assert table.count(where="v.n::double IS NULL") == sum(number is None for _, number in model.values())


def test_a_literal_gives_a_variant_its_type(catalog):
    table = catalog.create_table("db.t", "id INT, v VARIANT")
    values = ["9007199254740993", "9007199254740992", "true", '"2024-01-02"', '"x"', "7.4"]
    table.write(pa.table({"id": range(6), "v": [f'{{"a": {value}}}' for value in values]}))
    for where, ids in {
        "v.a = 9007199254740993": [0],
        "v.a = 7": [],
        "v.a::int = 7": [5],
        "v.a IN ('x', 7.4)": [4, 5],
        "v.a > DATE '2024-01-01'": [3],
        "'x' = V.a": [4],
        "v.A = 'x'": [],
        "v.a::double * 2 = 14.8": [5],
    }.items():
        assert table.read(where=where)["id"].to_pylist() == ids, where
    with pytest.raises(InvalidInput, match="Cast it"):
        table.read(where="v.a = id")


def test_only_rows_that_are_returned_can_fail_a_cast(catalog):
    table = catalog.create_table(
        "db.t", "id INT, v VARIANT", primary_key=["id"], options={SCHEMA: "v ROW<n INT>"}
    )
    table.write(pa.table({"id": [1, 2], "v": ['{"n": "old"}', '{"n": "many"}']}))
    table.write(pa.table({"id": [1], "v": ['{"n": 300}']}))
    assert table.read(columns=["v.n::decimal(5, 1)"], where="id = 1")[0].to_pylist() == [Decimal(300)]
    assert table.read(columns=["v:n?::int"])[0].to_pylist() == [300, None]
    for columns, value in ((["v.n::int"], "many"), (["v", "v.n::int"], "many"), (["v.n::tinyint"], "300")):
        with pytest.raises(InvalidInput, match=f"db.t: v.n::.* has the value .?{value}.*Cast with \\?::"):
            table.read(columns=columns)


@pytest.mark.parametrize("file_format", ["parquet", "orc", "avro"])
def test_fields_of_rows_follow_changes_of_the_schema(catalog, file_format):
    columns = "id INT, r ROW<a INT NOT NULL, deep ROW<b STRING, gone INT>>"
    table = catalog.create_table("db.t", columns, options={"file.format": file_format})
    table.write(pa.table({"id": [1, 2], "r": [{"a": 5, "deep": {"b": "x", "gone": 1}}, None]}))
    table.alter(drop=["r.deep.gone"], rename={"r.deep.b": "c"}, widen={"r.a": "BIGINT"})
    table.alter(rename={"r": "row"}, add={"row.deep.gone": "INT"})
    found = table.read(columns=["row.a", "row.deep.c", "row.deep.gone", "row.deep"])
    assert [list(row.values()) for row in found.to_pylist()] == [
        [5, "x", None, {"c": "x", "gone": None}],
        [None] * 4,
    ]
    assert found.schema[0].type == pa.int64()
    assert table.read(columns=["row.deep.gone"], where="row.deep.gone IS NULL").num_rows == 2
    assert table.count(where="row.a IS NULL") == table.count(where="row.a > 4") == 1


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ("r.nn", "Did you mean 'n'"),
        ("r.n.x", "'r.n' is INT"),
        ("r[0]", "by name into a ROW"),
        ("r.n::string", "only a variant"),
        ("v.a::array<int>", "cannot be cast"),
        ("v.a[", "goes wrong after 'v.a'"),
        ("v" + ".a" * 3000, "up to 4096"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_paths_are_explained(catalog, column, message):
    table = catalog.create_table("db.t", "r ROW<n INT>, v VARIANT, `v.own` INT")
    assert table.read(columns=["v.own", "`v`.own"]).schema.types == [pa.int32(), variant.TYPE]
    with pytest.raises(InvalidInput, match=message):
        table.read(columns=[column])
