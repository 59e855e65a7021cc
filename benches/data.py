"""Seeded data, as DuckDB queries. Every random choice is a hash of the row's number and a salt."""

DAY = 86_400_000
# Records are spread evenly over the 14 days before NOW, so a retention of 7 days expires half.
NOW = 1_768_435_200_000
SPAN = 14 * DAY

ORDER_SCHEMA = (
    "id BIGINT, version BIGINT, status TEXT, country TEXT, quantity BIGINT, "
    "amount DECIMAL(10,2), email TEXT, sku TEXT, session TEXT, updated BIGINT"
)
UPDATE_SCHEMA = "data JSON, timestamp BIGINT, multiplicity BIGINT"


def draw(salt: int, below: int) -> str:
    return f"(hash(i * 16 + {salt}) % {below})::BIGINT"


def pick(salt: int, words: str) -> str:
    return f"{words.split()}[1 + {draw(salt, len(words.split()))}]"


def uniform(keys: int) -> str:
    return draw(0, keys)


def zipf(keys: int) -> str:
    """Rank k has a probability of about 1/k."""
    return f"floor(pow({keys + 1}, {draw(0, 2**52)} / {2**52}))::BIGINT - 1"


def each_twice(keys: int) -> str:
    """Even rows walk through all the keys in a scrambled order; odd rows are uniform."""
    return f"if(i % 2 = 0, i // 2 * 2654435761 % {keys}, {uniform(keys)})"


def numbered(records: int, key: str) -> str:
    """Rows of `i`, the record's number; `k`, its key's number; and `ms`, its time."""
    ms = f"{NOW - SPAN} + i * {SPAN} // {records}"
    return f"(SELECT i, {key} AS k, {ms} AS ms FROM range({records}) r(i))"


def records(rows: str, key: str, value: str) -> str:
    return f"SELECT epoch_ms(ms) AS timestamp, {key} AS key, {value} AS value FROM {rows}"


def order_key(number: str) -> str:
    return f"'order-' || lpad({number}::TEXT, 8, '0')"


# About 200 bytes. Versions mostly rise with the offset, but neighbours arrive out of order.
ORDER = f"""concat(
    '{{"id":', k, ',"version":', (ms - {NOW - SPAN}) // 60000 + {draw(1, 4000)},
    ',"status":"', {pick(2, "created paid packed shipped delivered returned")},
    '","country":"', {pick(3, "US US US DE DE GB FR JP BR IN CA AU ES IT NL SE")},
    '","quantity":', 1 + {draw(4, 9)}, ',"amount":', {draw(5, 900)}, '.', 10 + {draw(6, 90)},
    ',"email":"customer', hash(k) % 250000, '@example.com","sku":"SKU-', 10000 + {draw(7, 20000)},
    '","session":"', lower(hex(hash(i * 16 + 8))), '","updated":', ms, '}}')"""


def orders(rows: str) -> str:
    return records(rows, order_key("k"), ORDER)


def recent_orders(count: int, among: int) -> str:
    """New records for keys drawn from the last `among` records of the table `t`."""
    last = f'SELECT key, "offset" FROM t ORDER BY "offset" DESC LIMIT {among}'
    return orders(
        f"""(SELECT hash("offset") % {2**40} AS i, substr(decode(key), 7)::BIGINT AS k, {NOW} AS ms
             FROM ({last}) ORDER BY i LIMIT {count})"""
    )


def updates(rows: str) -> str:
    """Changes to a multiset of rows: three insertions for each retraction."""
    value = f"""concat(
        '{{"data":{{"account":', k, ',"region":"region-', k % 20, '"}},"timestamp":', ms,
        ',"multiplicity":', if({draw(1, 4)} = 0, -1, 1), '}}')"""
    return records(rows, "NULL::TEXT", value)


def counters(rows: str) -> str:
    return records(rows, "'c' || k", f"""concat('{{"n":', {draw(1, 1000)}, '}}')""")


def tags(rows: str) -> str:
    """Sorted sets of two members."""
    return records(rows, "'k' || k", f"concat('a', {draw(1, 8)}, ',b', {draw(2, 8)})")
